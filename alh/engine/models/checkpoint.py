"""Checkpoint folders to models and back. A tensor that is missing, misshapen or left over is an error."""

import json
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from alh.engine.models.config import Json, parse_draft, parse_target
from alh.engine.models.eagle import EagleHead
from alh.engine.models.llama import Llama
from alh.errors import UsageError

Parsed = TypeVar("Parsed")

_TARGET_PREFIX = re.compile(r"^model\.")
_DRAFT_PREFIX = re.compile(r"^(model\.)?(midlayer\.|layers\.0\.)?")
_DERIVED = re.compile(r"(^t2d|rotary_emb\.\w+)$")


def load_target(folder: Path, device: str = "cpu") -> Llama:
    config = _read_json(folder / "config.json", parse_target)
    check_device(device)
    tensors = _read_tensors(folder, _TARGET_PREFIX, torch.device(device))
    if config.tie_word_embeddings and "embed_tokens.weight" in tensors:
        tensors["lm_head.weight"] = tensors["embed_tokens.weight"]
    with torch.device("meta"):
        target = Llama(config)
    _fill(target, tensors, folder)
    return target.to(device)


def load_draft(folder: Path, target: Llama) -> EagleHead:
    """On the target's device, and sharing its embedding and output layer where the head has none."""
    config = _read_json(folder / "config.json", lambda raw: parse_draft(raw, target.config))
    embedding = target.embed_tokens.weight
    tensors = _read_tensors(folder, _DRAFT_PREFIX, embedding.device)
    if "hidden_norm.weight" not in tensors:
        raise UsageError(f"{folder} is not an EAGLE-3 head: it has no `hidden_norm` tensor")
    tensors.setdefault("embed_tokens.weight", embedding)
    if config.draft_vocab_size == target.config.vocab_size:
        tensors.setdefault("lm_head.weight", target.lm_head.weight)
        tensors.setdefault("d2t", embedding.new_zeros(config.draft_vocab_size, dtype=torch.int64))
    with torch.device("meta"):
        head = EagleHead(config, target.config)
    _fill(head, tensors, folder)
    target_ids = head.d2t.cpu() + torch.arange(config.draft_vocab_size)
    if target_ids.min() < 0 or target_ids.max() >= target.config.vocab_size:
        raise UsageError(f"{folder}: `d2t` points outside the target's vocabulary; it must hold offsets")
    return head.to(embedding.device)


def unfused_tensors(model: Llama | EagleHead) -> dict[str, Tensor]:
    """The model's tensors as a checkpoint splits them, without the `model.` or `midlayer.` prefix."""
    tensors: dict[str, Tensor] = {}
    for _, tensor, rows in layout(model):
        tensors.update(zip(rows, tensor.split_with_sizes(list(rows.values())), strict=True))
    return tensors


def check_device(device: str) -> None:
    kind, _, number = device.partition(":")
    if kind == "cuda" and int(number or 0) >= (count := torch.cuda.device_count()):
        seen = f"only {count}, numbered from 0" if count else "no CUDA GPU"
        advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build"
        raise UsageError(
            f"device {device!r} was asked for, but torch {torch.__version__} sees {seen}; "
            f"{advice}, or use --device cpu"
        )


def layout(model: Llama | EagleHead) -> Iterator[tuple[str, Tensor, dict[str, int]]]:
    """Each tensor of the model, with the checkpoint's tensors that it stacks and their numbers of rows."""
    for name, tensor in model.state_dict().items():
        if "qkv_proj" in name:
            sizes = model.config.qkv_sizes
            rows = {name.replace("qkv", part): size for part, size in zip("qkv", sizes, strict=True)}
        elif "gate_up" in name:
            rows = {name.replace("gate_up", part): len(tensor) // 2 for part in ("gate", "up")}
        else:
            rows = {name: len(tensor)}
        yield name, tensor, rows


def _fill(model: Llama | EagleHead, tensors: dict[str, Tensor], folder: Path) -> None:
    state = {}
    for name, tensor, rows in layout(model):
        for part, count in rows.items():
            if part not in tensors:
                raise UsageError(f"{folder}: the weights lack `{part}`")
            found, expected = list(tensors[part].shape), [count, *tensor.shape[1:]]
            if found != expected:
                raise UsageError(
                    f"{folder}: `{part}` has shape {found}, but the configuration needs {expected}"
                )
        parts = [tensors.pop(part) for part in rows]
        state[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
    if unused := sorted(name for name in tensors if not _DERIVED.search(name)):
        raise UsageError(f"{folder}: the weights hold `{unused[0]}`, which the embedded engine cannot use")
    model.requires_grad_(False).load_state_dict(state, assign=True)


def _read_json(path: Path, parse: Callable[[Json], Parsed]) -> Parsed:
    try:
        raw = json.loads(path.read_bytes())
        if not isinstance(raw, dict):
            raise ValueError("expected a JSON object")
        return parse(raw)
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; a model is a local checkpoint folder"
        ) from error
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error
    except (TypeError, AttributeError, KeyError) as error:
        raise UsageError(f"{path}: a setting is missing or has the wrong type ({error})") from error


def _weight_files(folder: Path) -> list[Path]:
    for single in (folder / "model.safetensors", folder / "pytorch_model.bin"):
        index = folder / f"{single.name}.index.json"
        if index.exists():
            return _read_json(
                index, lambda raw: sorted({folder / name for name in raw["weight_map"].values()})
            )
        if single.exists():
            return [single]
    if shards := sorted(folder.glob("*.safetensors")):
        return shards
    raise UsageError(f"{folder} holds no weights: expected *.safetensors or pytorch_model.bin")


def _read_tensors(folder: Path, prefix: re.Pattern[str], device: torch.device) -> dict[str, Tensor]:
    tensors = {}
    for path in _weight_files(folder):
        try:
            stored = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
        except (OSError, EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(
                f"cannot read {path}; is it cut short, or a Git LFS pointer? ({reason})"
            ) from error
        for name, tensor in stored.items():
            dtype = torch.float32 if tensor.is_floating_point() else None
            tensors[prefix.sub("", name)] = tensor.to(device, dtype)
    return tensors
