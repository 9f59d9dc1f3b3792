"""Recurrent layers over paged memory: a block stores the state after the last token computed in it.

A state cannot be rolled back, so a step can give the state after any of its tokens, and stores nothing until
verification has said which tokens stand.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from alh.engine.attention import Span
from alh.engine.cache.groups import blocks_for
from alh.engine.cache.pool import NULL_BLOCK
from alh.engine.models import Advance, Pass


class PagedRecurrence:
    """One batch's pass through all the recurrent layers."""

    def __init__(self, spans: Sequence[Span], block_size: int) -> None:
        self._spans = spans
        self._block_size = block_size
        self._computed: list[
            tuple[Tensor, list[Pass]]
        ] = []  # each layer's memory, and its pass over each span

    def __call__(self, memory: Tensor, advance: Advance, inputs: Tensor) -> Tensor:
        """`memory` is one layer's, [blocks, state size]."""
        parts = inputs.split_with_sizes([span.end - span.start for span in self._spans])
        passes = [
            advance(part, self._restore(memory, span)) for span, part in zip(self._spans, parts, strict=True)
        ]
        self._computed.append((memory, passes))
        return torch.cat([each.outputs for each in passes])

    def store(self, rejected: Sequence[int]) -> None:
        """Checkpoint each span, less the `rejected` tokens at its end."""
        size = self._block_size
        for at, ((start, end, table), dropped) in enumerate(zip(self._spans, rejected, strict=True)):
            for index in range(start // size, blocks_for(end - dropped, size)):
                if table[index] != NULL_BLOCK:
                    last = min(end - dropped, (index + 1) * size) - 1 - start
                    for memory, passes in self._computed:
                        memory[table[index]] = passes[at].state_after(last)

    def _restore(self, memory: Tensor, span: Span) -> Tensor | None:
        """A copy, since a pass may read it again after `store` has written to its block."""
        return memory[span.block_table[(span.start - 1) // self._block_size]].clone() if span.start else None
