"""Computes one step: the target's forward pass, verification, then new drafts. Owns the KV memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alh.engine.attention import PagedAttention, Span, kv_shape
from alh.engine.cache.groups import FULL_ATTENTION, Group, sliding_window
from alh.engine.drafter import Drafter
from alh.engine.models import Llama, ModelConfig
from alh.engine.options import Limits
from alh.engine.request import Chunk, ChunkResult
from alh.engine.sampler import sampled_positions, verify


def layer_groups(config: ModelConfig) -> list[Group]:
    return [FULL_ATTENTION if window is None else sliding_window(window) for window in config.windows]


def kv_groups(config: ModelConfig) -> list[Group]:
    return list(dict.fromkeys([FULL_ATTENTION, *layer_groups(config)]))


def block_shapes(config: ModelConfig, block_size: int) -> list[tuple[int, ...]]:
    """What each layer stores in a block."""
    return [kv_shape(config, block_size) for _ in config.windows]


class Runner:
    def __init__(self, target: Llama, drafter: Drafter | None, limits: Limits) -> None:
        self.drafter = drafter
        # Writing the zeros touches every page now, so the process does not seem to leak as the cache fills.
        self.memory = [
            target.lm_head.weight.new_zeros(limits.kv_blocks, *shape)
            for shape in block_shapes(target.config, limits.block_size)
        ]
        self._target = target
        self._groups = kv_groups(target.config)
        self._group_of_layer = [self._groups.index(group) for group in layer_groups(target.config)]

    @torch.inference_mode()
    def execute(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        hidden, aux = self._forward(chunks)
        rows: list[int] = []
        offset = 0
        for chunk in chunks:
            offset += len(chunk.tokens)
            rows += range(offset - len(sampled_positions(chunk)), offset)
        sampled = verify(chunks, self._target.logits(hidden[self._ids(rows)]))
        drafts = self.drafter.propose(chunks, sampled, aux) if self.drafter else [[] for _ in chunks]
        return [ChunkResult(*pair) for pair in zip(sampled, drafts, strict=True)]

    def _forward(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
        attention = {
            index: PagedAttention(
                [Span(chunk.start, chunk.end, chunk.block_tables[index]) for chunk in chunks],
                self.memory[self._group_of_layer.index(index)],
                self._groups[index].lookback,
            )
            for index in set(self._group_of_layer)
        }

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            return attention[self._group_of_layer[layer]](self.memory[layer], queries, keys, values)

        token_ids = self._ids([token for chunk in chunks for token in chunk.tokens])
        positions = self._ids([position for chunk in chunks for position in range(chunk.start, chunk.end)])
        return self._target.forward(
            token_ids, positions, attend, self.drafter.aux_layers if self.drafter else ()
        )

    def _ids(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.memory[0].device)
