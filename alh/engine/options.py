"""What a user can ask of the engine. Imports no torch, so that `--help` and bad options answer at once."""

import re
from dataclasses import dataclass
from enum import StrEnum

from alh.errors import UsageError

MAX_DRAFT_TOKENS = 32


class Fault(StrEnum):
    STALE_LOOKAHEAD = "stale-lookahead"
    EAGLE_DROP_SPIRAL = "eagle-drop-spiral"
    SPARSE_RETENTION = "sparse-retention"
    STALE_DRAFTS = "stale-drafts"
    NAN_DRAFT = "nan-draft"
    FP64_SAMPLER = "fp64-sampler"


@dataclass(frozen=True)
class Options:
    model: str = "canary"  # a shipped pair's name, or a checkpoint folder
    draft: str | None = None
    served_model_name: str | None = None
    draft_tokens: int | None = None  # None: five where there is a draft model
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 2048
    max_model_len: int | None = None
    block_size: int = 32
    kv_blocks: int | None = None
    enable_prefix_caching: bool = True
    retention_interval: int | None = 0  # None: dense
    device: str = "cpu"
    faults: frozenset[Fault] = frozenset()

    def __post_init__(self) -> None:
        for flag, value, least in (
            ("--draft-tokens", self.draft_tokens, 0),
            ("--max-num-seqs", self.max_num_seqs, 1),
            ("--max-num-batched-tokens", self.max_num_batched_tokens, 1),
            ("--max-model-len", self.max_model_len, 2),
            ("--block-size", self.block_size, 1),
            ("--kv-blocks", self.kv_blocks, 2),
            ("--prefix-cache-retention-interval", self.retention_interval, 0),
        ):
            if value is not None and value < least:
                raise UsageError(f"{flag} must be at least {least}, not {value}")
        if (self.draft_tokens or 0) > MAX_DRAFT_TOKENS:
            raise UsageError(f"--draft-tokens must be at most {MAX_DRAFT_TOKENS}, not {self.draft_tokens}")
        if not re.fullmatch(r"cpu|cuda(:0|:[1-9][0-9]?)?", self.device):
            raise UsageError(f"--device must be cpu or cuda (cuda:N for one of several), not {self.device!r}")
        if (self.retention_interval or 0) % self.block_size:
            raise UsageError(
                f"--prefix-cache-retention-interval must be a multiple of the block size, {self.block_size}"
            )


@dataclass(frozen=True)
class Limits:
    """The options once the model has filled in what they left open."""

    draft_tokens: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    block_size: int
    kv_blocks: int
    enable_prefix_caching: bool = True
    retention_interval: int | None = 0


def parse_faults(names: list[str]) -> frozenset[Fault]:
    try:
        return frozenset(Fault(name) for name in names)
    except ValueError:
        unknown = next(name for name in names if name not in list(Fault))
        raise UsageError(f"there is no fault {unknown!r}; choose from {', '.join(Fault)}") from None


def parse_retention(text: str) -> int | None:
    if text.lower() in ("dense", "none"):
        return None
    try:
        return int(text)
    except ValueError:
        raise UsageError(
            f"--prefix-cache-retention-interval takes `dense` or a number of tokens, not {text!r}"
        ) from None
