"""The parts that targets and heads share. Tensors are [..., tokens, features], with any leading dimensions.

Serving a tiny model is bound by the number of torch calls, so projections are fused, and `forward` is called
directly, past the hooks that `nn.Module` would look for.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from alh.engine.models.config import ModelConfig

# (layer, queries [..., T, heads, d], keys and values [..., T, kv_heads, d]) -> [..., T, heads, d].
# Queries and keys come rotated. The callee masks, scales by 1/sqrt(d), and keeps whatever cache it wants.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Rotation = tuple[Tensor, Tensor]


class Rotary(nn.Module):
    """Rotary position embedding (Su et al., 2021), pairing each feature with the one half a head away."""

    frequencies: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # The device is named because models are built on "meta" and no checkpoint fills this buffer.
        exponents = torch.arange(0, config.head_dim, 2, device="cpu") / config.head_dim
        frequencies = 1 / config.rope_theta**exponents / config.rope_position_scale
        if scaling := config.rope_scaling:
            turns = frequencies * scaling.original_max_position_embeddings / math.tau
            kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
            frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
        # Negating the first half gives its sines the sign that the rotation needs, and leaves cosines alone.
        self.register_buffer("frequencies", torch.cat((-frequencies, frequencies)), persistent=False)

    def forward(self, positions: Tensor) -> Rotation:
        angles = positions[..., None, None] * self.frequencies
        return angles.cos(), angles.sin()


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, input_size: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = config.head_dim
        self.heads, self.kv_heads = config.num_heads, config.num_kv_heads
        self.qkv_proj = nn.Linear(input_size, sum(config.qkv_sizes), config.attention_bias)
        self.o_proj = nn.Linear(config.qkv_sizes[0], config.hidden_size, config.attention_bias)

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        heads = self.qkv_proj.forward(hidden).view(*hidden.shape[:-1], -1, self.head_dim)
        unrotated, values = heads.split_with_sizes((self.heads + self.kv_heads, self.kv_heads), -2)
        rotated = _rotate(unrotated, rotation).type_as(values)
        queries, keys = rotated.split_with_sizes((self.heads, self.kv_heads), -2)
        return self.o_proj.forward(attend(self.layer, queries, keys, values).flatten(-2))


class GatedAttention(nn.Module):
    """Qwen 3.5's: queries and keys are normed, and each query brings a gate for its output."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.head_dim
        queries, keys, values = config.qkv_sizes
        self.q_proj = nn.Linear(config.hidden_size, 2 * queries, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, keys, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, values, bias=False)
        self.o_proj = nn.Linear(queries, config.hidden_size, bias=False)
        self.q_norm = OffsetRmsNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = OffsetRmsNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        queries, gates = torch.unflatten(self.q_proj.forward(hidden), -1, (-1, 2, self.head_dim)).unbind(-2)
        keys = torch.unflatten(self.k_proj.forward(hidden), -1, (-1, self.head_dim))
        values = torch.unflatten(self.v_proj.forward(hidden), -1, (-1, self.head_dim))
        queries = _rotate(self.q_norm.forward(queries), rotation).type_as(values)
        keys = _rotate(self.k_norm.forward(keys), rotation).type_as(values)
        return self.o_proj.forward((attend(self.layer, queries, keys, values) * gates.sigmoid()).flatten(-2))


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_up_proj.forward(hidden).chunk(2, -1)
        return self.down_proj.forward(functional.silu(gate) * up)


class RmsNorm(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.rms_norm_eps
        self.root_size = math.sqrt(config.hidden_size)
        self.zero, self.min_length = torch.tensor([0, self.root_size * math.sqrt(self.eps)], device="cpu")

    def forward(self, hidden: Tensor) -> Tensor:
        if not hidden.is_cpu:
            return functional.rms_norm(hidden, self.weight.shape, self.weight, self.eps)
        # The same in four operations; on a CPU torch's own takes about ten.
        length = torch.linalg.vector_norm(hidden, 2, -1, True).hypot(self.min_length)
        return torch.addcdiv(self.zero, hidden * self.weight, length, value=self.root_size)


class OffsetRmsNorm(nn.Module):
    """Qwen 3.5's, whose weights are stored less one."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.rms_norm(hidden.float(), self.weight.shape, 1 + self.weight, self.eps)


def residual_norm(config: ModelConfig) -> RmsNorm | OffsetRmsNorm:
    return OffsetRmsNorm(config.hidden_size, config.rms_norm_eps) if config.delta_net else RmsNorm(config)


def embedding(config: ModelConfig) -> nn.Embedding:
    """Uninitialised: drawing random numbers on the meta device costs seconds of imports."""
    shape = config.vocab_size, config.hidden_size
    return nn.Embedding(*shape, _weight=torch.empty(shape))
