"""The arms of an ablation: each is a change to how the engine is launched. The first is the reference."""

import json
from dataclasses import replace
from os.path import expanduser
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from alh.canary import MODEL_NAME, PAIR_NAMES, pair_paths
from alh.errors import UsageError
from alh.files.settings import Word, as_word, read_settings
from alh.launch.target import EMBEDDED, VLLM, Target

MAX_ARMS = 50


class Arm(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1, max_length=80)]
    engine_args: tuple[Word, ...] = ()  # after the command's own
    patches: tuple[str, ...] = ()  # besides the command's own
    vllm: str | None = None
    engine: str | None = None
    points_to: str | None = None  # what it means when this change stops the drift

    def applied_to(self, target: Target) -> Target:
        if self.vllm or self.engine:
            vllm = Path(expanduser(self.vllm)) if self.vllm else target.vllm if self.engine == VLLM else None
            target = replace(target, engine=self.engine or VLLM, vllm=vllm)
        return replace(
            target,
            engine_args=(*target.engine_args, *map(as_word, self.engine_args)),
            patches=(*target.patches, *self.patches),
        )


class _ArmsFile(Struct, forbid_unknown_fields=True):
    arms: Annotated[list[Arm], Meta(min_length=1, max_length=MAX_ARMS)]


def read_arms(path: Path) -> list[Arm]:
    return read_settings(path, _ArmsFile).arms


def usual_arms(target: Target) -> tuple[list[Arm], list[str]]:
    """The arms that apply to this engine and model, and notes on those that do not."""
    if target.launches not in (EMBEDDED, VLLM):
        raise UsageError("the usual arms are vLLM's flags; for an engine file, list your own with --arms")
    arms = [
        Arm(name="as is"),
        Arm(
            name="prefix caching off",
            engine_args=("--no-enable-prefix-caching",),
            points_to="cached prefixes",
        ),
        Arm(
            name="one sequence at a time",
            engine_args=("--max-num-seqs", 1),
            points_to="one request's effect on another in the batch",
        ),
    ]
    if target.launches == EMBEDDED:
        return arms, ["The embedded engine has no async scheduling, hybrid switch or patches to try."]
    arms.append(
        Arm(name="async scheduling off", engine_args=("--no-async-scheduling",), points_to="async scheduling")
    )
    notes = []
    if _may_be_hybrid(target.model or MODEL_NAME):
        flag = "--disable-hybrid-kv-cache-manager"
        arms.append(
            Arm(name="hybrid KV manager off", engine_args=(flag,), points_to="hybrid KV cache groups")
        )
    else:
        notes.append("The model's layers are all of one kind, so the hybrid KV manager was left alone.")
    return [*arms, Arm(name="patched", patches=("auto",), points_to="a bug that the patches fix")], notes


def _may_be_hybrid(model: str) -> bool:
    """False only for a model on disk whose configuration shows that it is not."""
    folder = pair_paths(model)[0] if model in PAIR_NAMES else Path(model)
    try:
        text = (folder / "config.json").read_text()
        config = json.loads(text)
        config = config.get("text_config", config)
        kinds = set(config.get("layer_types") or ())
    except (OSError, ValueError, AttributeError, TypeError):
        return True
    if kinds:
        return len(kinds) > 1
    local = config.get("sliding_window") or config.get("attention_chunk_size")
    return bool(local) or any(sign in text for sign in ("mamba", "hybrid", "linear_"))
