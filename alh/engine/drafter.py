"""Runs the EAGLE-3 head after each step: it brings the draft KV up to date, then guesses ahead."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from alh.engine.attention import Span, indices, kv_shape
from alh.engine.cache.groups import DRAFT_GROUP
from alh.engine.models import EagleHead
from alh.engine.options import Limits
from alh.engine.padded_attention import attention_for
from alh.engine.request import Chunk


class DraftTables:
    """Where the drafter finds each request's blocks."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def rows(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        return [chunk.block_tables[DRAFT_GROUP] for chunk in chunks]


class Drafter:
    def __init__(self, head: EagleHead, limits: Limits, tables: DraftTables) -> None:
        self.aux_layers = head.aux_layers
        self.memory = head.fc.weight.new_zeros(limits.kv_blocks, *kv_shape(head.config, limits.block_size))
        self._head = head
        self._draft_tokens = limits.draft_tokens
        self._tables = tables

    def propose(self, chunks: Sequence[Chunk], sampled: Sequence[list[int]], aux: Tensor) -> list[list[int]]:
        """New drafts for each chunk. `aux` has the target's states, a row for each token of the step."""
        spans, hidden = self._catch_up(chunks, sampled, aux)
        # As in vLLM, a request in mid-prefill drafts too, and the scheduler ignores the result.
        going_on = [index for index, chunk in enumerate(chunks) if chunk.proposes]
        if not going_on:
            return [[] for _ in chunks]
        drafts = self._guess([spans[index] for index in going_on], hidden[self._ids(going_on)])
        by_index = dict(zip(going_on, drafts, strict=True))
        return [by_index.get(index, []) for index in range(len(chunks))]

    def _catch_up(
        self, chunks: Sequence[Chunk], sampled: Sequence[list[int]], aux: Tensor
    ) -> tuple[list[Span], Tensor]:
        """Fill the slots of the tokens that stand. Slot t takes the target's states at t with token t+1."""
        spans: list[Span] = []
        rows: list[int] = []
        next_tokens: list[int] = []
        offset = 0
        for chunk, own, table in zip(chunks, sampled, self._tables.rows(chunks), strict=True):
            following = chunk.tokens[1 : len(chunk.tokens) - chunk.num_drafts]
            following += own if chunk.next_token is None else [chunk.next_token]
            spans.append(Span(chunk.start, chunk.start + len(following), table))
            rows += range(offset, offset + len(following))
            next_tokens += following
            offset += len(chunk.tokens)
        hidden = self._forward(spans, self._ids(next_tokens), self._head.combine(aux[self._ids(rows)]))
        last_rows = [total - 1 for total in accumulate(span.end - span.start for span in spans)]
        return spans, hidden[self._ids(last_rows)]

    def _guess(self, spans: list[Span], hidden: Tensor) -> list[list[int]]:
        """Each guess but the last is fed back, and so written into a lookahead slot."""
        guesses = [self._head.propose(hidden)]
        while len(guesses) < self._draft_tokens:
            spans = [Span(span.end, span.end + 1, span.block_table) for span in spans]
            hidden = self._forward(spans, guesses[-1], hidden)
            guesses.append(self._head.propose(hidden))
        return torch.stack(guesses, 1).tolist()

    def _forward(self, spans: Sequence[Span], token_ids: Tensor, hidden: Tensor) -> Tensor:
        # With one layer, a slot's keys and values do not depend on attention, so only the token that
        # drafts has to attend.
        attention = attention_for(self.memory)(spans, self.memory, last_only=True)
        positions = self._ids([position for span in spans for position in range(span.start, span.end)])
        return self._head.forward(token_ids, positions, hidden, lambda _, *qkv: attention(self.memory, *qkv))

    def _ids(self, values: list[int]) -> Tensor:
        return indices(values, self.memory)
