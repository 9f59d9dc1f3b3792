"""Which of vLLM's draws the `sampler` patch takes over. benchmarks/sampler_patch.py tests the draws, on a GPU."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from alh.plugin import sampler
from alh.plugin.hooks import MissingHookError
from alh.plugin.sampler.patch import draw_with_kernel

NAME = "vllm.v1.worker.gpu.sample.sampler"


def gumbel_sample(logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature, **options):
    return "vLLM's"


@pytest.fixture
def vllm(monkeypatch):
    module, platform = ModuleType(NAME), SimpleNamespace(is_cuda=lambda: True)
    module.gumbel_sample, module.Sampler = gumbel_sample, type("Sampler", (), {"__module__": NAME})
    monkeypatch.setitem(sys.modules, NAME, module)
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))
    monkeypatch.setattr(
        sampler, "kernel", SimpleNamespace(draw_for_requests=lambda *_: "alh's"), raising=False
    )
    return module, platform


def test_it_takes_only_the_plain_draw(vllm):
    draw_with_kernel()

    def draw(**options):
        usual = {"apply_temperature": False, "is_drafting": False, "use_fp64": False}
        return vllm[0].gumbel_sample([[0.0]], [0], [1.0], [0], [0], **usual | options)

    assert draw() == "alh's"
    assert draw(use_fp64=True) == draw(apply_temperature=True) == draw(bias=[[1.0]]) == "vLLM's"


def test_it_fails_where_it_does_not_fit(vllm):
    vllm[0].gumbel_sample = lambda logits, temperature: None
    with pytest.raises(MissingHookError, match="other parameters"):
        draw_with_kernel()
    vllm[1].is_cuda = lambda: False
    with pytest.raises(MissingHookError, match="NVIDIA GPU"):
        draw_with_kernel()
