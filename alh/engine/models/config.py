"""What a checkpoint's config.json means. Whatever the models would compute wrongly is refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Json = Mapping[str, Any]

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "recurrent"
RECURRENT_MODEL_TYPE = "alh_recurrent"  # a type of its own, so that other engines refuse it
DELTA_NET, DELTA_NET_MODEL_TYPE = "linear_attention", "qwen3_5_text"

_TARGET_TYPES = ("llama", RECURRENT_MODEL_TYPE, DELTA_NET_MODEL_TYPE)
_UNSUPPORTED_DRAFT_OPTIONS = ("norm_before_fc", "fc_norm", "norm_output", "parallel_drafting")


@dataclass(frozen=True)
class RopeScaling:
    """Wavelengths past the original context are stretched by `factor`, as in Llama 3.1."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True)
class DeltaNetConfig:
    heads: int
    head_dim: int
    conv_tokens: int

    @property
    def state_size(self) -> int:
        return self.heads * self.head_dim * (self.head_dim + 3 * (self.conv_tokens - 1))


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rms_norm_eps: float
    rope_theta: float
    rope_position_scale: float  # linear scaling: positions are divided by it
    rope_scaling: RopeScaling | None
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    eos_token_ids: tuple[int, ...]
    windows: tuple[int | None, ...]  # per layer: the tokens that a query sees, itself included; None for all
    recurrent_layers: tuple[int, ...]  # these have a state of `state_size` numbers, and no attention
    state_size: int
    delta_net: DeltaNetConfig | None  # in a Qwen 3.5, whose norms and attention are its own too

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads)]


@dataclass(frozen=True, kw_only=True)
class DraftConfig:
    layer: ModelConfig
    draft_vocab_size: int
    aux_layers: tuple[int, ...]  # id i is the target's residual stream after i layers
    norm_before_residual: bool


def parse_target(raw: Json) -> ModelConfig:
    """Raises ValueError, in words for the user, as does `parse_draft`."""
    if _is_eagle3(raw):
        raise ValueError("this is an EAGLE-3 head, not a target model")
    if raw.get("model_type") not in _TARGET_TYPES:
        raise ValueError(
            f"`model_type` is {raw.get('model_type')!r}; the embedded engine runs Llama models only"
        )
    return _parse_model(raw)


def parse_draft(raw: Json, target: ModelConfig) -> DraftConfig:
    # The `speculators` library nests the layer's settings; other heads keep them at the top.
    layer = _parse_model(raw.get("transformer_layer_config", raw))
    options = {**raw, **(raw.get("eagle_config") or {})}
    if layer.num_layers != 1:
        raise ValueError(f"the embedded engine runs EAGLE-3 heads of one layer, not {layer.num_layers}")
    if (layer.windows[0] or target.max_positions) < target.max_positions or layer.recurrent_layers:
        raise ValueError("the embedded engine runs EAGLE-3 heads with full attention only")
    for option in _UNSUPPORTED_DRAFT_OPTIONS:
        if options.get(option):
            raise ValueError(f"`{option}` is not supported")
    if options.get("use_aux_hidden_state") is False:
        raise ValueError("`use_aux_hidden_state: false` is not supported")
    if layer.vocab_size != target.vocab_size:
        raise ValueError(
            f"the head was made for a vocabulary of {layer.vocab_size:,}, but the target has {target.vocab_size:,}"
        )
    depth = target.num_layers
    aux_layers = tuple(options.get("eagle_aux_hidden_state_layer_ids") or (2, depth // 2, depth - 3))
    if len(set(aux_layers)) < len(aux_layers) or not set(aux_layers) <= set(range(depth + 1)):
        raise ValueError(
            f"auxiliary layers {list(aux_layers)} are not distinct layers of a target that has {depth}; "
            "set `eagle_aux_hidden_state_layer_ids`"
        )
    return DraftConfig(
        layer=layer,
        draft_vocab_size=_count(raw, "draft_vocab_size", layer.vocab_size),
        aux_layers=tuple(sorted(aux_layers)),
        norm_before_residual=bool(options.get("norm_before_residual")),
    )


def _is_eagle3(raw: Json) -> bool:
    return "draft_vocab_size" in raw or any("Eagle3" in name for name in raw.get("architectures") or ())


def _parse_model(raw: Json) -> ModelConfig:
    if raw.get("quantization_config"):
        raise ValueError("quantized weights are not supported")
    if raw.get("hidden_act", "silu") != "silu":
        raise ValueError(f"`hidden_act` {raw['hidden_act']!r} is not supported, only 'silu'")
    hidden_size, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    kv_heads = _count(raw, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
    # Transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`.
    rope = {**raw, **(raw.get("rope_scaling") or {}), **(raw.get("rope_parameters") or {})}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in ("default", "linear", "llama3"):
        raise ValueError(f"rope type {rope_type!r} is not supported, only 'default', 'linear' and 'llama3'")
    delta_net = _delta_net(raw) if raw.get("model_type") == DELTA_NET_MODEL_TYPE else None
    if _number(rope, "partial_rotary_factor", 0.25 if delta_net else 1) != 1:
        raise ValueError("a `partial_rotary_factor` other than 1 is not supported")
    recurrent = DELTA_NET if delta_net else RECURRENT
    eos, kinds = raw.get("eos_token_id"), _layer_types(raw, recurrent)
    gated_state_size = _count(raw, "state_size") if RECURRENT in kinds else 0
    return ModelConfig(
        vocab_size=_count(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_count(raw, "intermediate_size"),
        num_layers=_count(raw, "num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=_count(raw, "head_dim", hidden_size // heads),
        max_positions=_count(raw, "max_position_embeddings", 2048),
        rms_norm_eps=_number(raw, "rms_norm_eps", 1e-6),
        rope_theta=_number(rope, "rope_theta", 10_000),
        rope_position_scale=_number(rope, "factor") if rope_type == "linear" else 1.0,
        rope_scaling=_llama3_scaling(rope) if rope_type == "llama3" else None,
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
        tie_word_embeddings=bool(raw.get("tie_word_embeddings")),
        eos_token_ids=() if eos is None else tuple(eos) if isinstance(eos, list) else (eos,),
        windows=_windows(raw, kinds),
        recurrent_layers=tuple(index for index, kind in enumerate(kinds) if kind == recurrent),
        state_size=delta_net.state_size if delta_net else gated_state_size,
        delta_net=delta_net,
    )


def _delta_net(raw: Json) -> DeltaNetConfig:
    heads, head_dim = _count(raw, "linear_num_key_heads"), _count(raw, "linear_key_head_dim")
    if (heads, head_dim) != (_count(raw, "linear_num_value_heads"), _count(raw, "linear_value_head_dim")):
        raise ValueError("a delta net whose keys and values differ in heads or size is not supported")
    return DeltaNetConfig(heads, head_dim, _count(raw, "linear_conv_kernel_dim"))


def _llama3_scaling(rope: Json) -> RopeScaling:
    return RopeScaling(**{name: _number(rope, name) for name in RopeScaling.__annotations__})


def _layer_types(raw: Json, recurrent: str) -> list[str]:
    depth = _count(raw, "num_hidden_layers")
    kinds = list(raw.get("layer_types") or [FULL] * depth)
    if len(kinds) != depth:
        raise ValueError(f"`layer_types` has {len(kinds)} entries for {depth} layers")
    if unknown := set(kinds) - {FULL, SLIDING, recurrent}:
        raise ValueError(f"layer type {min(unknown)!r} is not supported")
    return kinds


def _windows(raw: Json, kinds: list[str]) -> tuple[int | None, ...]:
    """Only the layers that `layer_types` names slide. Beyond vLLM's format, sizes may be a list, one a layer."""
    sizes = raw.get("sliding_window")
    if not isinstance(sizes, list):
        sizes = [sizes] * len(kinds)
    elif [size is not None for size in sizes] != [kind == SLIDING for kind in kinds]:
        raise ValueError(
            "a `sliding_window` list needs a size for each sliding layer, and null for each other"
        )
    return tuple(
        _count({"sliding_window": size}, "sliding_window") if kind == SLIDING else None
        for kind, size in zip(kinds, sizes, strict=True)
    )


def _number(raw: Json, name: str, default: float | None = None) -> float:
    value = default if raw.get(name) is None else raw[name]
    if value is None:
        raise ValueError(f"`{name}` is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise ValueError(f"`{name}` must be a positive number, not {value!r}")
    return value


def _count(raw: Json, name: str, default: int | None = None) -> int:
    value = _number(raw, name, default)
    if value % 1:
        raise ValueError(f"`{name}` must be a whole number, not {value!r}")
    return int(value)
