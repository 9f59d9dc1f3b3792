"""A gated linear recurrence that takes attention's place in a layer (after minGRU; Feng et al., 2024).

It stands in for the Mamba layers of hybrid models: all that it knows of earlier tokens is one vector, which
cannot be rebuilt from a block of keys and values, so a prefix cache has to checkpoint it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from alh.engine.models.config import ModelConfig

# (layer, decay [..., T, S], drive [..., T, S]) -> the state after each token [..., T, S].
# The callee knows where each sequence starts and from which state, and gives `scan` one at a time.
Recur = Callable[[int, Tensor, Tensor], Tensor]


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
        keep, candidate, gate = self.in_proj.forward(hidden).float().chunk(3, -1)
        decay = keep.sigmoid()
        states = recur(self.layer, decay, (1 - decay) * candidate)
        return self.out_proj.forward((states * functional.silu(gate)).type_as(hidden))
