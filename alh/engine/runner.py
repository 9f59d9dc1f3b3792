"""Computes one step: the target's forward pass, verification, then new drafts. Owns the KV memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alh.engine.attention import PagedAttention, Span, indices, kv_shape
from alh.engine.cache.groups import FULL_ATTENTION, RECURRENT, Group, sliding_window
from alh.engine.drafter import Drafter
from alh.engine.models import Advance, Llama, ModelConfig
from alh.engine.options import Limits
from alh.engine.padded_attention import attention_for
from alh.engine.recurrence import PagedRecurrence
from alh.engine.request import Chunk, ChunkResult
from alh.engine.sampling.sampler import Sampler, logprobs_of, sampled_positions


def layer_groups(config: ModelConfig) -> list[Group]:
    attending = [FULL_ATTENTION if window is None else sliding_window(window) for window in config.windows]
    return [RECURRENT if layer in config.recurrent_layers else group for layer, group in enumerate(attending)]


def kv_groups(config: ModelConfig) -> list[Group]:
    return list(dict.fromkeys([FULL_ATTENTION, *layer_groups(config)]))


def block_shapes(config: ModelConfig, block_size: int) -> list[tuple[int, ...]]:
    """What each layer stores in a block."""
    return [
        (config.state_size,) if group.recurrent else kv_shape(config, block_size)
        for group in layer_groups(config)
    ]


class Runner:
    def __init__(self, target: Llama, sampler: Sampler, drafter: Drafter | None, limits: Limits) -> None:
        self.drafter = drafter
        # Writing the zeros touches every page now, so the process does not seem to leak as the cache fills.
        self.memory = [
            target.lm_head.weight.new_zeros(limits.kv_blocks, *shape)
            for shape in block_shapes(target.config, limits.block_size)
        ]
        self._target = target
        self._sampler = sampler
        self._block_size = limits.block_size
        self._groups = kv_groups(target.config)
        self._layer_groups = layer_groups(target.config)

    @torch.inference_mode()
    def execute(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        spans = {
            group: [Span(chunk.start, chunk.end, chunk.block_tables[index]) for chunk in chunks]
            for index, group in enumerate(self._groups)
        }
        recurrence = PagedRecurrence(spans.get(RECURRENT, []), self._block_size)
        hidden, aux = self._forward(chunks, spans, recurrence)
        logits = self._target.logits(hidden[indices(_sampled_rows(chunks), hidden)])
        sampled = self._sampler.verify(chunks, logits)
        if RECURRENT in spans:
            pairs = zip(chunks, sampled, strict=True)
            recurrence.store([len(sampled_positions(chunk)) - len(own) for chunk, own in pairs])
        drafts = self.drafter.propose(chunks, sampled, aux) if self.drafter else [[] for _ in chunks]
        logprobs = logprobs_of(chunks, logits, sampled)
        return [ChunkResult(*parts) for parts in zip(sampled, drafts, logprobs, strict=True)]

    def _forward(
        self, chunks: Sequence[Chunk], spans: dict[Group, list[Span]], recurrence: PagedRecurrence
    ) -> tuple[Tensor, Tensor]:
        attention: dict[Group, PagedAttention] = {}

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            group, memory = self._layer_groups[layer], self.memory[layer]
            if group not in attention:
                attention[group] = attention_for(memory)(spans[group], memory, group.lookback)
            return attention[group](memory, queries, keys, values)

        def recur(layer: int, advance: Advance, inputs: Tensor) -> Tensor:
            return recurrence(self.memory[layer], advance, inputs)

        token_ids = [token for chunk in chunks for token in chunk.tokens]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        aux_layers = self.drafter.aux_layers if self.drafter else ()
        like = self.memory[0]
        return self._target.forward(
            indices(token_ids, like), indices(positions, like), attend, aux_layers, recur
        )


def _sampled_rows(chunks: Sequence[Chunk]) -> list[int]:
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += len(chunk.tokens)
        rows += range(end - len(sampled_positions(chunk)), end)
    return rows
