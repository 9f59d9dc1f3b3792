"""Attention over paged KV memory for a GPU, where a call for each sequence would cost more than the work.

Tiles are padded to one shape and attend together. A tile's padding repeats slots that it may see, so here
too whatever a block held before cannot reach another request.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from alh.engine.attention import PagedAttention, Tile, indices

_BATCH_SLOTS = 2**16  # bounds the copy of keys and values that one call reads, unless a single tile has more


class _Batch(NamedTuple):
    rows: Tensor  # [tiles, queries]
    slots: Tensor  # [tiles, keys]
    mask: Tensor  # [tiles, 1, queries * heads that share keys, keys]


class PaddedAttention(PagedAttention):
    def _prepare(self, tiles: list[Tile], memory: Tensor) -> None:
        self._groups = list(_group(tiles))
        self._batches: list[_Batch] = []
        # Where each query's output is among the padded ones.
        places: list[int] = []
        offset = 0
        for group in self._groups:
            padded = max(tile.queries for tile in group)
            for tile in group:
                places += range(offset, offset + tile.queries)
                offset += padded
        self._places = indices(places, memory)

    def _attend(self, memory: Tensor, queries: Tensor) -> Tensor:
        _, heads, width = queries.shape
        kv_heads = memory.shape[2] // 2
        sharing = heads // kv_heads
        self._batches = self._batches or list(self._make_batches(memory, sharing))
        outputs = []
        for rows, slots, mask in self._batches:
            folded = queries[rows].view(*rows.shape, kv_heads, sharing, width).transpose(1, 2).flatten(2, 3)
            keys, values = memory.flatten(0, 1)[slots].transpose(1, 2).chunk(2, 1)
            output = functional.scaled_dot_product_attention(folded, keys, values, mask)
            unfolded = output.reshape(len(rows), kv_heads, -1, sharing, width).transpose(1, 2)
            outputs.append(unfolded.reshape(-1, heads, width))
        return torch.cat(outputs)[self._places]

    def _make_batches(self, memory: Tensor, sharing: int) -> Iterator[_Batch]:
        size = memory.shape[1]
        row = 0
        for group in self._groups:
            most_blocks = max(len(tile.blocks) for tile in group)
            numbers: list[int] = []
            for tile in group:
                numbers += [row, tile.queries, tile.first_slot, tile.keys, *tile.blocks]
                numbers += [0] * (most_blocks - len(tile.blocks))
                row += tile.queries
            table = indices(numbers, memory).view(len(group), -1)
            first_row, queries, first_slot, keys, blocks = table.split_with_sizes(
                [1, 1, 1, 1, most_blocks], 1
            )
            query = torch.arange(max(tile.queries for tile in group), device=memory.device).minimum(
                queries - 1
            )
            key = torch.arange(max(tile.keys for tile in group), device=memory.device)
            slot = first_slot + key.minimum(keys - 1)
            age = (keys - queries + query).repeat_interleave(sharing, 1)[:, None, :, None] - key
            hidden = age < 0 if self._lookback is None else (age < 0) | (age > self._lookback)
            mask = memory.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
            yield _Batch(first_row + query, blocks.gather(1, slot // size) * size + slot % size, mask)


def _group(tiles: Sequence[Tile]) -> Iterator[list[Tile]]:
    group: list[Tile] = []
    longest = 0
    for tile in tiles:
        if group and (len(group) + 1) * max(longest, tile.keys) > _BATCH_SLOTS:
            yield group
            group, longest = [], 0
        group.append(tile)
        longest = max(longest, tile.keys)
    yield group


def attention_for(memory: Tensor) -> type[PagedAttention]:
    return PaddedAttention if memory.is_cuda else PagedAttention
