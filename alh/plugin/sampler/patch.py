"""Has vLLM draw tokens with alh's kernel. The distribution is the same, but a seed gives another text."""

import inspect
from collections.abc import Callable
from typing import Any

from ..hooks import MissingHookError, find_class, logger, wrap

_MODULE = "vllm.v1.worker.gpu.sample.sampler"
_PARAMETERS = ["logits", "expanded_idx_mapping", "temperature", "seed", "pos", "apply_temperature"]
_PLAIN_DRAW = {"apply_temperature": False, "is_drafting": False, "use_fp64": False}


def draw_with_kernel() -> None:
    """Only the plain sampler's draw. Drafts, their verification and FP64 noise keep vLLM's own kernels."""
    if not find_class("vllm.platforms.current_platform").is_cuda():
        raise MissingHookError("the kernel needs an NVIDIA GPU")
    parameters = list(inspect.signature(find_class(f"{_MODULE}.gumbel_sample")).parameters)
    if parameters[: len(_PARAMETERS)] != _PARAMETERS:
        raise MissingHookError(f"{_MODULE}.gumbel_sample has other parameters")
    kernel: Any = None

    def draw(original: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
        nonlocal kernel
        if options != _PLAIN_DRAW or not len(tensors[0]):
            return original(*tensors, **options)
        if kernel is None:
            from . import kernel as loaded  # only a worker needs Triton

            kernel = loaded
            logger.info("alh: sampler: its kernel now draws the tokens")
        return kernel.draw_for_requests(*tensors)

    wrap(inspect.getmodule(find_class(f"{_MODULE}.Sampler")), "gumbel_sample", draw)
