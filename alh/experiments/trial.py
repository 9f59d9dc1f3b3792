"""What every experiment is made of: soaks, one after another, each in a folder of its own.

An experiment only chooses the next trial, and says what they show together.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from alh.errors import NotReadyError, StartInterruptedError, UsageError
from alh.model.verdict import Verdict
from alh.report.live import LiveDisplay
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from alh.store.run import claim_folder


@dataclass(frozen=True)
class Trial:
    folder: Path
    verdict: Verdict | None  # None if it could not run
    summary: str
    patches: tuple[str, ...] = ()  # confirmed active by the engine
    interrupted: bool = False  # by the user, who wants no further trial


@contextmanager
def claim_empty_folder(folder: Path) -> Iterator[None]:
    with claim_folder(folder):
        if any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; choose another --out")
        yield


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:100]


def trial_folder(out: Path, number: int, name: str) -> Path:
    return out / f"{number}-{slug(name)}"


def run_trial(number: int, name: str, options: SoakOptions, display: LiveDisplay) -> Trial:
    """In a folder under `options.out`. Only the first, number 1, raises if it cannot run, since then none may."""
    folder = trial_folder(options.out, number, name)
    try:
        soaked = soak(replace(options, out=folder), display)
    except (UsageError, NotReadyError) as error:
        if number == 1:
            raise
        display.notice(reason := f"It could not run: {str(error).splitlines()[0]}")
        return Trial(folder, None, reason, interrupted=isinstance(error, StartInterruptedError))
    return Trial(folder, soaked.verdict, soaked.verdict.summary, soaked.info.patches, soaked.interrupted)
