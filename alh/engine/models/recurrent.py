"""Layers that keep a state in attention's place, and the simplest: a gated linear recurrence (Feng et al., 2024).

All that such a layer knows of earlier tokens is its state, which cannot be rebuilt from a block of keys and
values, so a prefix cache has to checkpoint it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from alh.engine.models.config import ModelConfig


class Pass(NamedTuple):
    outputs: Tensor  # [..., T, features]
    state_after: Callable[[int], Tensor]  # a token of this pass -> [..., state size]


# (inputs [..., T, features], the state before them or None) -> a pass over consecutive tokens.
Advance = Callable[[Tensor, Tensor | None], Pass]
# (layer, advance, inputs) -> outputs. The callee knows where each sequence starts, and from which state.
Recur = Callable[[int, Advance, Tensor], Tensor]


def from_the_start(layer: int, advance: Advance, inputs: Tensor) -> Tensor:
    return advance(inputs, None).outputs


def scan(decay: Tensor, drive: Tensor, initial: Tensor | None = None) -> Tensor:
    """Every state of h[t] = decay[t] * h[t-1] + drive[t], from `initial` [..., S] or from zero.

    Takes log2(T) passes, each of which doubles how far back a state reaches (Hillis and Steele, 1986).
    """
    states, reach = drive, 1
    while reach < drive.shape[-2]:
        states = torch.addcmul(states, decay, _delayed(states, reach, 0))
        decay = decay * _delayed(decay, reach, 1)
        reach *= 2
    return states if initial is None else torch.addcmul(states, decay, initial.unsqueeze(-2))


def _delayed(series: Tensor, tokens: int, fill: float) -> Tensor:
    return functional.pad(series, (0, 0, tokens, -tokens), value=fill)


class Recurrence(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.in_proj = nn.Linear(config.hidden_size, 3 * config.state_size)
        self.out_proj = nn.Linear(config.state_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor, recur: Recur) -> Tensor:
        # States are float32 whatever the weights are, since their rounding errors add up.
        outputs = recur(self.layer, _advance, self.in_proj.forward(hidden).float())
        return self.out_proj.forward(outputs.type_as(hidden))


def _advance(inputs: Tensor, initial: Tensor | None) -> Pass:
    keep, candidate, gate = inputs.chunk(3, -1)
    decay = keep.sigmoid()
    states = scan(decay, (1 - decay) * candidate, initial)
    return Pass(states * functional.silu(gate), lambda token: states[..., token, :])
