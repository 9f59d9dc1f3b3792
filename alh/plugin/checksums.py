"""The audit's half in a worker: checksums of KV blocks, computed on the device that holds them.

It uses only the methods of the tensors that it is given, so it needs no import of torch.
"""

from collections.abc import Mapping, Sequence
from typing import Any

RPC_NAME = "alh_checksums"

# By KV cache group, then by layer: whether the layer is the draft's, and a checksum for each block asked for.
Checksums = dict[int, dict[str, tuple[bool, list[int]]]]

_GATHER_BYTES = 4 << 20  # bounds the device memory that a checksum borrows


def worker_checksums(worker: Any, blocks_by_group: Mapping[int, Sequence[int]]) -> Checksums | str:
    """A failure comes back as text: an exception in one worker would put the others' replies out of step."""
    try:
        config = worker.model_runner.kv_cache_config
        layers = worker.vllm_config.compilation_config.static_forward_context
        target_modules = {id(module) for module in worker.get_model().modules()}
        return {
            group: {
                name: (
                    id(layers[name]) not in target_modules,
                    block_checksums(layers[name].kv_cache, config.num_blocks, block_ids),
                )
                # The worker's own list: with pipeline parallelism each stage has other layers.
                for name in config.kv_cache_groups[group].layer_names
            }
            for group, block_ids in blocks_by_group.items()
        }
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def block_checksums(cache: Any, num_blocks: int, block_ids: Sequence[int]) -> list[int]:
    """The sum of each block's bits as 32-bit integers: exact, and the same for NaN as for any number."""
    if isinstance(cache, list):  # up to 0.18
        (cache,) = cache
    blocks = _by_block(cache, num_blocks)
    empty = cache.new_empty(0)
    if blocks.element_size() == 1:
        blocks = blocks.view(empty.byte().dtype)  # not every device can index 8-bit floats
    at_once = max(_GATHER_BYTES // (blocks[0].numel() * blocks.element_size()), 1)
    sums: list[int] = []
    for start in range(0, len(block_ids), at_once):
        gathered = blocks[list(block_ids[start : start + at_once])]
        sums += gathered.contiguous().flatten(1).view(empty.int().dtype).sum(dim=1).tolist()
    return sums


def _by_block(cache: Any, num_blocks: int) -> Any:
    """A view whose first axis is the scheduler's blocks."""
    # Backends put the blocks first, or second after the K/V axis. Some split a block into smaller ones.
    for axis in (0, 1):
        if cache.shape[axis] % num_blocks == 0:
            return cache.unflatten(axis, (num_blocks, -1)).movedim(axis, 0)
    # From 0.35, a packed cache that is split so has other layers' pages between its blocks, and none after the last.
    stride, pages = divmod(cache.shape[0], num_blocks - 1)
    if cache.shape[1] == 1 and 0 < pages < stride:
        return cache.unfold(0, pages, stride)
    raise ValueError(f"no axis of a KV cache of shape {tuple(cache.shape)} holds {num_blocks} blocks")
