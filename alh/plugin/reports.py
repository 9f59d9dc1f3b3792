"""What vLLM's processes tell the launcher: small JSON files in one folder, each replaced whole."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

ACTIVE = "active"
NOT_NEEDED = "not needed"
UNKNOWN_RELEASE = "not applied"
FAILED = "failed"

EXPECTED_ENGINES = "expected-engines.json"
ENGINE_FILES = "engine-*.json"

# By patch or feature: its state, and the reason for it. Plain data, since it crosses vLLM's RPC.
Outcomes = dict[str, tuple[str, str]]


@dataclass
class LayerDamage:
    is_draft: bool
    blocks: int = 0
    ranks: list[int] = field(default_factory=list)


@dataclass
class AuditTotals:
    watched_blocks: int = 0  # that were ever given a first checksum
    comparisons: int = 0
    damaged_blocks: int = 0
    layers: dict[str, LayerDamage] = field(default_factory=dict)
    unwatched: list[str] = field(default_factory=list)  # the managers of the groups that are left out


@dataclass
class EngineReport:
    """One engine core, which is one data-parallel rank, with its workers."""

    rank: int
    outcomes: Outcomes
    workers: list[Outcomes | None]  # None: the plugin is not loaded there
    stopped: dict[str, str] = field(default_factory=dict)  # features that failed later on, and why
    audit: AuditTotals = field(default_factory=AuditTotals)

    @property
    def active(self) -> list[str]:
        return [name for name, (state, _) in self.outcomes.items() if state == ACTIVE]

    def save(self, folder: Path | None) -> None:
        save_json(folder, ENGINE_FILES.replace("*", str(self.rank)), asdict(self))

    def problems(self) -> list[str]:
        """What failed to load, or is active in the engine core and not in one of its workers."""
        found = [f"{name} failed: {why}" for name, (state, why) in self.outcomes.items() if state == FAILED]
        for rank, outcomes in enumerate(self.workers):
            for name in self.active:
                state, why = (outcomes or {}).get(
                    name, (FAILED, "the plugin or its variables did not reach it")
                )
                if state != ACTIVE:
                    found.append(f"{name} is not active in worker {rank}: {why}")
        return found


def save_json(folder: Path | None, name: str, content: object) -> None:
    if folder is None:
        return
    # A report that can't be written must not stop the engine. The launcher takes a missing one for a failure.
    with suppress(OSError):
        partial = folder / f".{name}.{os.getpid()}"
        partial.write_text(json.dumps(content))
        partial.replace(folder / name)
