import pytest
import torch

from alh.engine.models import scan


@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 37])
def test_scan_gives_the_states_of_a_plain_loop(tokens):
    torch.manual_seed(tokens)
    decay, drive, initial = torch.rand(2, tokens, 5) ** 0.1, torch.randn(2, tokens, 5), torch.randn(2, 5)
    for start in (None, initial):
        states = [torch.zeros(2, 5) if start is None else start]
        for token in range(tokens):
            states.append(decay[:, token] * states[-1] + drive[:, token])
        torch.testing.assert_close(scan(decay, drive, start), torch.stack(states[1:], 1))
