"""The pairs' shapes, and their files as vLLM reads them."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from alh.canary import (
    DELTA_NET_MODEL_NAME,
    MODEL_NAME,
    RECURRENT_MODEL_NAME,
    TWO_WINDOWS_MODEL_NAME,
    WINDOW_MODEL_NAME,
)
from alh.canary.vocabulary import BOS, BYTE_TOKENS, DRAFT_TOKEN_IDS, EOS, TOKEN_IDS, VOCAB_SIZE
from alh.engine.models import EagleHead, Llama
from alh.engine.models.checkpoint import unfused_tensors
from alh.engine.models.config import (
    DELTA_NET,
    DELTA_NET_MODEL_TYPE,
    FULL,
    RECURRENT,
    RECURRENT_MODEL_TYPE,
    SLIDING,
    Json,
)

_CONTEXT_TOKENS = 4096
_AUX_LAYERS = (1, 2, 3)  # vLLM's default for four layers names one twice, and fails on the first request

# Joins the messages' text, and adds nothing.
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message['content'] is string %}{{ message['content'] }}"
    "{% else %}{% for part in message['content'] %}{{ part['text'] }}{% endfor %}{% endif %}{% endfor %}"
)


def target_config(pair_name: str) -> Json:
    window = {"layer_types": [SLIDING, FULL] * 2, "sliding_window": 128}
    differences: dict[str, Json] = {
        MODEL_NAME: {},
        WINDOW_MODEL_NAME: window,
        TWO_WINDOWS_MODEL_NAME: window,
        DELTA_NET_MODEL_NAME: {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": DELTA_NET_MODEL_TYPE,
            "layer_types": [DELTA_NET, FULL] * 2,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 1,
            # As in Qwen's own models, since vLLM's fastest kernels take no other size.
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "partial_rotary_factor": 1.0,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 1.0},
        },
        RECURRENT_MODEL_NAME: {
            "architectures": ["AlhRecurrentForCausalLM"],
            "model_type": RECURRENT_MODEL_TYPE,
            "layer_types": [RECURRENT, FULL] * 2,
            "state_size": 192,
        },
    }
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "hidden_act": "silu",
        "max_position_embeddings": _CONTEXT_TOKENS,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "bos_token_id": TOKEN_IDS[BOS],
        "eos_token_id": TOKEN_IDS[EOS],
        "torch_dtype": "bfloat16",
        **differences[pair_name],
    }


def draft_config(pair_name: str) -> Json:
    # vLLM gives a Llama one size of window, so the second is the head's. It must see the whole prompt.
    window = {"layer_types": [SLIDING], "sliding_window": _CONTEXT_TOKENS}
    aux_layers = {"eagle_aux_hidden_state_layer_ids": _AUX_LAYERS}  # releases look in different places
    return {
        **target_config(MODEL_NAME),
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": len(DRAFT_TOKEN_IDS),
        **aux_layers,
        "eagle_config": aux_layers,
        **(window if pair_name == TWO_WINDOWS_MODEL_NAME else {}),
    }


def save_target(target: Llama, config: Json, folder: Path) -> None:
    tensors = {
        name if name.startswith("lm_head") else f"model.{name}": tensor
        for name, tensor in unfused_tensors(target).items()
    }
    _save(tensors, config, folder)
    _write_json(_tokenizer(), folder / "tokenizer.json")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "model_max_length": _CONTEXT_TOKENS,
        "clean_up_tokenization_spaces": False,
        "chat_template": _CHAT_TEMPLATE,
    }
    _write_json(settings, folder / "tokenizer_config.json")


def save_draft(head: EagleHead, config: Json, folder: Path) -> None:
    """Without its embedding, which is the target's."""
    tensors = {
        name if name.startswith(("fc.", "norm.", "lm_head.", "d2t")) else f"midlayer.{name}": tensor
        for name, tensor in unfused_tensors(head).items()
        if name != "embed_tokens.weight"
    }
    tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), torch.tensor(DRAFT_TOKEN_IDS))
    _save(tensors, config, folder)


def save_adapter(factors: Mapping[str, tuple[Tensor, Tensor]], folder: Path) -> None:
    """As PEFT does. `factors` has the two matrices of each projection, by its name in the target."""
    tensors = {
        f"base_model.model.model.{name}.lora_{part}.weight": tensor
        for name, pair in factors.items()
        for part, tensor in zip("AB", pair, strict=True)
    }
    rank = len(next(iter(tensors.values())))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": MODEL_NAME,
        "r": rank,
        "lora_alpha": rank,
        "bias": "none",
        "target_modules": sorted({name.rpartition(".")[2] for name in factors}),
    }
    _save(tensors, config, folder, prefix="adapter_")


def _tokenizer() -> Json:
    """Byte-level BPE with no merges: a word is either one whole token or falls back to its bytes.

    Written as JSON because the `tokenizers` classes for building one differ between its releases.
    """
    # Such vocabularies spell a visible byte as itself, and the others as the characters from U+0100 on.
    hidden = [byte for byte in range(BYTE_TOKENS) if chr(byte) == " " or not chr(byte).isprintable()]
    letters = [chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in range(BYTE_TOKENS)]
    tokens = [*letters, *(token.replace(" ", letters[ord(" ")]) for token in TOKEN_IDS)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    verbatim = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": TOKEN_IDS[token], "content": token, "special": True, **verbatim} for token in (BOS, EOS)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
        },
    }


def _save(tensors: dict[str, Tensor], config: Json, folder: Path, prefix: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {
        name: tensor.to("cpu", torch.bfloat16 if tensor.is_floating_point() else None, copy=True)
        for name, tensor in tensors.items()
    }
    save_file(stored, folder / f"{prefix}model.safetensors", metadata={"format": "pt"})
    _write_json(config, folder / f"{prefix}config.json")


def _write_json(settings: Json, path: Path) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
