"""Attention over paged KV memory, in plain torch.

Each sequence reads exactly the slots that it may see. Nothing is padded, so whatever a block held
before, NaN included, cannot reach another request.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from alh.engine.cache.groups import blocks_for
from alh.engine.models import ModelConfig

_TILE_TOKENS = 128  # queries that attend in one call: it bounds the mask, and skips most masked scores


class Span(NamedTuple):
    """Consecutive positions of one sequence. A batch lays its spans' tokens end to end."""

    start: int
    end: int
    block_table: list[int]


class Tile(NamedTuple):
    queries: int
    blocks: list[int]
    first_slot: int  # within those blocks
    keys: int  # the queries are the last of these


def kv_shape(config: ModelConfig, block_size: int) -> tuple[int, int, int]:
    """One layer's block: for each slot, the key heads and then the value heads."""
    return block_size, 2 * config.num_kv_heads, config.head_dim


def indices(values: Sequence[int], like: Tensor) -> Tensor:
    """On the device of `like`. Going through numpy takes a quarter of the time of `torch.tensor`."""
    return torch.from_numpy(np.array(values, np.int64)).to(like.device, non_blocking=True)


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
        last_rows = []
        tiles = []
        for start, end, table in spans:
            slot_mapping += [
                table[position // size] * size + position % size for position in range(start, end)
            ]
            last_rows.append(len(slot_mapping) - 1)
            for first in range(end - 1 if last_only else start, end, _TILE_TOKENS):
                stop = min(end, first + _TILE_TOKENS)
                oldest = 0 if lookback is None else max(0, first - lookback)
                blocks = table[oldest // size : blocks_for(stop, size)]
                tiles.append(Tile(stop - first, blocks, oldest % size, stop - oldest))
        self._slot_mapping = indices(slot_mapping, memory)
        self._rows = indices(last_rows, memory) if last_only and len(slot_mapping) > len(spans) else None
        self._lookback = lookback
        self._prepare(tiles, memory)

    def _prepare(self, tiles: list[Tile], memory: Tensor) -> None:
        self._tiles = tiles
        self._blocks = [indices(tile.blocks, memory) for tile in tiles]
        self._masks: list[Tensor | None] = []

    def __call__(self, memory: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`memory` is one layer's, [blocks, *kv_shape]."""
        memory.flatten(0, 1).index_copy_(0, self._slot_mapping, torch.cat((keys, values), 1))
        if self._rows is None:
            return self._attend(memory, queries)
        attended = self._attend(memory, queries.index_select(0, self._rows))
        return torch.zeros_like(queries).index_copy_(0, self._rows, attended)

    def _attend(self, memory: Tensor, queries: Tensor) -> Tensor:
        tokens, heads, width = queries.shape
        kv_heads = memory.shape[2] // 2
        sharing = heads // kv_heads
        # Heads that share keys go in as more queries of one head, so that the keys are read once.
        folded = (
            queries.view(tokens, kv_heads, sharing, width).transpose(0, 1).reshape(1, kv_heads, -1, width)
        )
        self._masks = self._masks or self._make_masks(sharing, queries)
        parts = folded.split_with_sizes([tile.queries * sharing for tile in self._tiles], 2)
        outputs = []
        for tile, blocks, part, mask in zip(self._tiles, self._blocks, parts, self._masks, strict=True):
            seen = memory.index_select(0, blocks).view(1, -1, 2 * kv_heads, width)
            keys, values = seen.narrow(1, tile.first_slot, tile.keys).transpose(1, 2).chunk(2, 1)
            outputs.append(functional.scaled_dot_product_attention(part, keys, values, mask))
        output = torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]
        return output.reshape(kv_heads, tokens, sharing, width).transpose(0, 1).reshape(tokens, heads, width)

    def _make_masks(self, sharing: int, like: Tensor) -> list[Tensor | None]:
        """What to add to each tile's scores. Every mask is a window on one band matrix."""
        rows = max(tile.queries for tile in self._tiles)
        if rows == 1:
            return [None] * len(self._tiles)
        past = max(tile.keys - tile.queries for tile in self._tiles)
        band = like.new_full((rows, past + rows), -math.inf).triu_(past + 1)
        if self._lookback is not None:
            band += torch.full_like(band, -math.inf).tril_(past - self._lookback - 1)
        band = band[:, None].expand(-1, sharing, -1).reshape(rows * sharing, -1)
        return [
            band[: tile.queries * sharing, past + tile.queries - tile.keys : past + tile.queries]
            for tile in self._tiles
        ]
