"""The gated delta net (Yang et al., 2025), as Qwen 3.5 has it: a short convolution, then a matrix for each head.

    S[t] = decay[t] * S[t-1] + key[t] update[t]'    update[t] = rate[t] * (value[t] - decay[t] * S[t-1]' key[t])

A state is those matrices, and the inputs that the convolution still needs.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from alh.engine.models.config import DeltaNetConfig, ModelConfig
from alh.engine.models.recurrent import Pass, Recur

_CHUNK_TOKENS = 128
_INITIAL_DT_BIAS = -4.0  # a state starts out lasting some fifty tokens


class GatedDeltaNet(nn.Module):
    def __init__(self, config: ModelConfig, shape: DeltaNetConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.shape = layer, shape
        width = shape.heads * shape.head_dim
        self.in_proj_qkv = nn.Linear(config.hidden_size, 3 * width, bias=False)
        self.in_proj_z = nn.Linear(config.hidden_size, width, bias=False)
        self.in_proj_b = nn.Linear(config.hidden_size, shape.heads, bias=False)
        self.in_proj_a = nn.Linear(config.hidden_size, shape.heads, bias=False)
        self.conv1d = nn.Conv1d(3 * width, 3 * width, shape.conv_tokens, groups=3 * width, bias=False)
        self.dt_bias = nn.Parameter(torch.full((shape.heads,), _INITIAL_DT_BIAS))
        self.A_log = nn.Parameter(torch.zeros(shape.heads))
        self.norm = nn.RMSNorm(shape.head_dim, config.rms_norm_eps)
        self.out_proj = nn.Linear(width, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor, recur: Recur) -> Tensor:
        log_decays = -self.A_log.exp() * functional.softplus(self.in_proj_a(hidden).float() + self.dt_bias)
        inputs = torch.cat((self.in_proj_qkv(hidden), self.in_proj_b(hidden).sigmoid(), log_decays), -1)
        with torch.autocast(hidden.device.type, enabled=False):  # a state's rounding errors add up
            outputs = self.norm(recur(self.layer, self._advance, inputs))
        return self.out_proj.forward(outputs.flatten(-2) * functional.silu(self.in_proj_z(hidden)))

    def _advance(self, inputs: Tensor, initial: Tensor | None) -> Pass:
        heads, head_dim, kept = self.shape.heads, self.shape.head_dim, self.shape.conv_tokens - 1
        projected, rates, log_decays = inputs.split_with_sizes((3 * heads * head_dim, heads, heads), -1)
        if initial is None:
            initial = inputs.new_zeros(*inputs.shape[:-2], self.shape.state_size)
        earlier, matrices = initial.tensor_split([kept * projected.shape[-1]], -1)
        projected = torch.cat((torch.unflatten(earlier, -1, (kept, -1)), projected), -2)
        mixed = functional.silu(self.conv1d(projected.mT).mT)
        queries, keys, values = torch.unflatten(mixed, -1, (3, heads, head_dim)).transpose(-4, -2).unbind(-3)
        outputs, matrices_after = delta_rule(
            _unit(queries) / head_dim**0.5,
            _unit(keys),
            values,
            rates.mT,
            log_decays.mT,
            torch.unflatten(matrices, -1, (heads, head_dim, head_dim)),
        )

        def state_after(token: int) -> Tensor:
            recent = projected[..., token + 1 : token + 1 + kept, :]
            return torch.cat((recent.flatten(-2), matrices_after(token).flatten(-3)), -1)

        return Pass(outputs.transpose(-3, -2), state_after)


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, rates: Tensor, log_decays: Tensor, initial: Tensor
) -> Pass:
    """S[t]' query[t] for each token. The first three are [..., T, d], the next two [..., T], and S is [..., d, d].

    Within a chunk the updates are one triangular system, so only the chunks follow each other.
    """
    tokens = keys.shape[-2]
    size = min(tokens, _CHUNK_TOKENS)
    queries, keys, values, rates, log_decays = (
        torch.unflatten(functional.pad(each, (0, 0, 0, -tokens % size)), -2, (-1, size))
        for each in (queries, keys, values, rates[..., None], log_decays[..., None])
    )
    elapsed = log_decays.cumsum(-2)
    from_start, between = elapsed.exp(), (elapsed - elapsed.mT).tril().exp().tril()
    own, per_state = torch.linalg.solve_triangular(
        rates * between * (keys @ keys.mT),
        rates * torch.cat((values, from_start * keys), -1),
        upper=False,
        unitriangular=True,
    ).chunk(2, -1)
    starts, updates = [initial], []
    by_chunk = own, per_state, from_start[..., -1:, :], between[..., -1:, :] * keys.mT
    for fresh, recalling, decay, writing in zip(*(each.unbind(-3) for each in by_chunk), strict=True):
        updates.append(fresh - recalling @ starts[-1])
        starts.append(decay * starts[-1] + writing @ updates[-1])
    outputs = from_start * queries @ torch.stack(starts[:-1], -3)
    outputs = outputs + between * (queries @ keys.mT) @ torch.stack(updates, -3)

    def state_after(token: int) -> Tensor:
        chunk, row = divmod(token, size)
        written = between[..., chunk, row, None, :] * keys[..., chunk, :, :].mT @ updates[chunk]
        return torch.add(from_start[..., chunk, row, None, :] * starts[chunk], written)

    return Pass(outputs.flatten(-3, -2)[..., :tokens, :], state_after)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
