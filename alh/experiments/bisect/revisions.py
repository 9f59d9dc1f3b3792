"""The revisions from the older of two to the newer: releases in the order of their numbers, or a checkout's commits."""

import re
import subprocess
from pathlib import Path

from msgspec import Struct

from alh.errors import UsageError

_RELEASE = re.compile(r"v?(\d+(?:\.\d+)*)(?:[.-]?(dev|a|b|rc|post)(\d*))?(?:\+[\w.]+)?")
_STAGES = ("dev", "a", "b", "rc", None, "post")


class Span(Struct, frozen=True):
    revisions: list[str]  # oldest first, with both ends
    is_good_older: bool


def release_span(good: str, bad: str, releases: str) -> Span:
    """`releases` is a list with commas, or a folder that has an entry for each."""
    if Path(releases).is_dir():
        names = [entry.name for entry in Path(releases).iterdir() if _RELEASE.fullmatch(entry.name)]
    else:
        names = releases.replace(",", " ").split()
    by_order = {_order(name): name for name in (good, bad, *names)}
    ends = _order(good), _order(bad)
    if ends[0] == ends[1]:
        raise UsageError("--good and --bad are the same release")
    between = [name for order, name in sorted(by_order.items()) if min(ends) <= order <= max(ends)]
    return Span(between, ends[0] < ends[1])


def _order(name: str) -> tuple[tuple[int, ...], int, int]:
    if not (match := _RELEASE.fullmatch(name)):
        raise UsageError(f"{name!r} is neither a release, like 0.22.1, nor a folder of releases")
    numbers = re.sub(r"(\.0+)+$", "", match[1])
    return tuple(map(int, numbers.split("."))), _STAGES.index(match[2]), int(match[3] or 0)


def commit_span(good: str, bad: str, repository: Path) -> Span:
    """Along first parents, so a merge stands for its whole branch."""
    good, bad = (_commit(name, repository) for name in (good, bad))
    if good == bad:
        raise UsageError("--good and --bad are the same commit")
    older = git(repository, "merge-base", good, bad)
    if older not in (good, bad):
        raise UsageError(
            f"neither --good nor --bad descends from the other; try their merge base, {older[:12]}"
        )
    newer = bad if older == good else good
    later = git(repository, "rev-list", "--first-parent", "--reverse", f"{older}..{newer}").split()
    descendants = set(git(repository, "rev-list", "--ancestry-path", f"{older}..{newer}").split())
    return Span([older, *filter(descendants.__contains__, later)], older == good)


def _commit(name: str, repository: Path) -> str:
    try:
        return git(repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except UsageError as error:
        raise UsageError(
            f"{name!r} is no commit in {repository} ({error}). Name the checkout with --repo, or list --releases"
        ) from None


def git(repository: Path, *arguments: str) -> str:
    done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True, check=False)
    if done.returncode:
        raise UsageError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip() or 'it failed'}")
    return done.stdout.decode(errors="replace").strip()
