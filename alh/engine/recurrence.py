"""Recurrent layers over paged memory: a block stores the state after the last token computed in it.

A state cannot be rolled back, so a step keeps the state after every token, and stores nothing until
verification has said which tokens stand.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from alh.engine.attention import Span, indices
from alh.engine.cache.groups import blocks_for
from alh.engine.cache.pool import NULL_BLOCK
from alh.engine.models import scan


class PagedRecurrence:
    """One batch's pass through all the recurrent layers."""

    def __init__(self, spans: Sequence[Span], block_size: int) -> None:
        self._spans = spans
        self._block_size = block_size
        self._computed: list[
            tuple[Tensor, Tensor]
        ] = []  # each layer's memory, and its state after each token

    def __call__(self, memory: Tensor, decay: Tensor, drive: Tensor) -> Tensor:
        """`memory` is one layer's, [blocks, state size]."""
        lengths = [span.end - span.start for span in self._spans]
        parts = zip(
            self._spans, decay.split_with_sizes(lengths), drive.split_with_sizes(lengths), strict=True
        )
        states = torch.cat(
            [scan(decays, drives, self._restore(memory, span)) for span, decays, drives in parts]
        )
        self._computed.append((memory, states))
        return states

    def store(self, rejected: Sequence[int]) -> None:
        """Checkpoint each span, less the `rejected` tokens at its end."""
        size = self._block_size
        blocks, rows = [], []
        offset = 0
        for (start, end, table), dropped in zip(self._spans, rejected, strict=True):
            for index in range(start // size, blocks_for(end - dropped, size)):
                if table[index] != NULL_BLOCK:
                    blocks.append(table[index])
                    rows.append(offset + min(end - dropped, (index + 1) * size) - 1 - start)
            offset += end - start
        for memory, states in self._computed:
            memory[indices(blocks, memory)] = states[indices(rows, memory)].to(memory.dtype)

    def _restore(self, memory: Tensor, span: Span) -> Tensor | None:
        return memory[span.block_table[(span.start - 1) // self._block_size]] if span.start else None
