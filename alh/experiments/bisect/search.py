"""Chooses the next revision, and says what the trials show. These types are the JSON of `bisect --json`."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from alh.experiments.bisect.revisions import Span
from alh.model.verdict import Outcome


class Mark(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"


class Tried(Struct, frozen=True, kw_only=True):
    revision: str
    mark: Mark
    reason: str
    log: str  # the path of the command's output


class Bisection(Struct, frozen=True, kw_only=True):
    verdict: Outcome  # a regression where a change broke the command, and a pass where one fixed it
    summary: str
    change: str | None = None  # the first revision that behaves as the newer end does, where it is known
    candidates: list[str] = []  # those that may be it, oldest first
    last_unchanged: str | None = None
    trials: list[Tried]


def next_revision(span: Span, marks: Mapping[str, Mark]) -> str | None:
    """The ends come first, since a search between two that are alike would blame one all the same."""
    for end, expected in _ends(span).items():
        if marks.get(end) is not expected:
            return None if end in marks else end
    low, high = _bounds(span, marks)
    untried = [at for at in range(low + 1, high) if span.revisions[at] not in marks]
    # The middle of those that are left, which moves away from a run of skipped ones.
    return span.revisions[untried[len(untried) // 2]] if untried else None


def conclude(span: Span, trials: list[Tried]) -> Bisection:
    latest = {trial.revision: trial for trial in trials}
    marks = {revision: trial.mark for revision, trial in latest.items()}
    for end, expected in _ends(span).items():
        if (trial := latest.get(end)) and trial.mark is not expected:
            summary = f"{end} was given as {expected}, but is {trial.mark}: {trial.reason}. See {trial.log}."
            return Bisection(verdict=Outcome.INCONCLUSIVE, summary=summary, trials=trials)
    if next_revision(span, marks):
        summary = "The search was interrupted. The same command with the same --out goes on with it."
        return Bisection(verdict=Outcome.INCONCLUSIVE, summary=summary, trials=trials)
    low, high = _bounds(span, marks)
    candidates, verb = span.revisions[low + 1 : high + 1], "broke" if span.is_good_older else "was fixed"
    where = f"at {candidates[0]}"
    if len(candidates) > 1:
        where = f"somewhere from {candidates[0]} to {candidates[-1]}, with {len(candidates) - 1} skipped"
    return Bisection(
        verdict=Outcome.REGRESSION if span.is_good_older else Outcome.PASS,
        summary=f"It {verb} after {span.revisions[low]}, {where}.",
        change=candidates[0] if len(candidates) == 1 else None,
        candidates=candidates,
        last_unchanged=span.revisions[low],
        trials=trials,
    )


def _ends(span: Span) -> dict[str, Mark]:
    older, newer = span.revisions[0], span.revisions[-1]
    good, bad = (older, newer) if span.is_good_older else (newer, older)
    return {bad: Mark.BAD, good: Mark.GOOD}


def _bounds(span: Span, marks: Mapping[str, Mark]) -> tuple[int, int]:
    """The newest revision that behaves as the older end does, and the oldest that does not."""
    older, newer = (Mark.GOOD, Mark.BAD) if span.is_good_older else (Mark.BAD, Mark.GOOD)
    seen = [marks.get(revision) for revision in span.revisions]
    high = seen.index(newer)
    return max(at for at in range(high) if seen[at] is older), high
