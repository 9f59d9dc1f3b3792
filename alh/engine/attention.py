"""Attention over paged KV memory, in plain torch.

Each sequence reads exactly the slots that it may see. Nothing is padded, so whatever a block held
before, NaN included, cannot reach another request.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from alh.engine.cache.groups import blocks_for
from alh.engine.models import ModelConfig


class Span(NamedTuple):
    """Consecutive positions of one sequence. A batch lays its spans' tokens end to end."""

    start: int
    end: int
    block_table: list[int]


class _Read(NamedTuple):
    queries: slice
    blocks: Tensor
    slots: slice  # within those blocks
    mask: Tensor | None


def kv_shape(config: ModelConfig, block_size: int) -> tuple[int, int, int]:
    """One layer's block: for each slot, the key heads and then the value heads."""
    return block_size, 2 * config.num_kv_heads, config.head_dim


class PagedAttention:
    """One batch's writes and reads, worked out once for all the layers of a KV group.

    With `last_only`, every token is written but only the last of each span attends; the other rows of
    the output are zero.
    """

    def __init__(
        self, spans: Sequence[Span], memory: Tensor, lookback: int | None = None, last_only: bool = False
    ) -> None:
        size = memory.shape[1]
        slot_mapping: list[int] = []
        self._reads = []
        for start, end, table in spans:
            slot_mapping += [
                table[position // size] * size + position % size for position in range(start, end)
            ]
            count = 1 if last_only else end - start
            oldest = 0 if lookback is None else max(0, end - count - lookback)
            self._reads.append(
                _Read(
                    queries=slice(len(slot_mapping) - count, len(slot_mapping)),
                    blocks=torch.tensor(table[oldest // size : blocks_for(end, size)], device=memory.device),
                    slots=slice(oldest % size, oldest % size + end - oldest),
                    mask=_mask(count, end - oldest, lookback, memory),
                )
            )
        self._slot_mapping = torch.tensor(slot_mapping, device=memory.device)

    def __call__(self, memory: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`memory` is one layer's, [blocks, *kv_shape]."""
        memory.flatten(0, 1).index_copy_(0, self._slot_mapping, torch.cat((keys, values), 1))
        output = torch.zeros_like(queries)
        by_head, output_by_head = queries.transpose(0, 1)[None], output.transpose(0, 1)[None]
        for read in self._reads:
            seen = memory.index_select(0, read.blocks).flatten(0, 1)[None, read.slots]
            seen_keys, seen_values = seen.transpose(1, 2).chunk(2, 1)
            output_by_head[:, :, read.queries] = functional.scaled_dot_product_attention(
                by_head[:, :, read.queries], seen_keys, seen_values, read.mask, enable_gqa=True
            )
        return output


def _mask(queries: int, keys: int, lookback: int | None, like: Tensor) -> Tensor | None:
    """What to add to the scores, where the queries are the last of the keys."""
    if queries == 1:
        return None
    past = keys - queries
    mask = like.new_full((queries, keys), -math.inf).triu_(past + 1)
    if lookback is not None:
        mask += like.new_full((queries, keys), -math.inf).tril_(past - lookback - 1)
    return mask
