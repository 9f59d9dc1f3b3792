import pytest
import torch

from tests.engine.offline import needs_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # beside another test process, more threads spin while they wait for a core
    return request.param
