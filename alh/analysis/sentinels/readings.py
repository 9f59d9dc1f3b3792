"""One type's sentinel answers, and how to compare two sets of them prompt by prompt."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from msgspec import Struct


class Answer(Struct, frozen=True):
    steps: float  # zero where there are no counts
    accepted: float
    text_crc: float | None

    @property
    def log_length(self) -> float:
        return math.log1p(self.accepted / self.steps)


@dataclass
class Reading:
    """One pass over a type's prompts."""

    sweep: int
    at_s: float
    quiet: bool  # no traffic was running
    answers: dict[int, Answer] = field(default_factory=dict)

    def __deepcopy__(self, _: object) -> Reading:
        return Reading(self.sweep, self.at_s, self.quiet, dict(self.answers))  # answers are immutable


@dataclass(frozen=True)
class Comparison:
    prompts: int
    same_text: bool
    before: float  # pooled AL
    after: float
    fall: float  # the mean over prompts, in log AL

    @property
    def loss(self) -> float:
        return 1 - self.after / self.before


def pooled_length(answers: Sequence[Answer]) -> float | None:
    steps = sum(answer.steps for answer in answers)
    return 1 + sum(answer.accepted for answer in answers) / steps if steps else None


def compare(before: Sequence[Reading], after: Sequence[Reading]) -> Comparison | None:
    """Another text has another AL, so prompts whose text changed are left out, unless most of them did."""
    pairs = []
    for prompt in after[-1].answers:
        old, new = (
            [r.answers[prompt] for r in readings if prompt in r.answers and r.answers[prompt].steps]
            for readings in (before, after)
        )
        if old and len(new) == len(after):
            pairs.append((old, new))
    unchanged = [(old, new) for old, new in pairs if len({answer.text_crc for answer in old + new}) == 1]
    same_text = 2 * len(unchanged) >= len(pairs)
    if not (pairs := unchanged if same_text else pairs):
        return None
    return Comparison(
        prompts=len(pairs),
        same_text=same_text,
        before=_mean_length([old for old, _ in pairs]),
        after=_mean_length([new for _, new in pairs]),
        fall=fmean(fmean(a.log_length for a in old) - fmean(a.log_length for a in new) for old, new in pairs),
    )


def _mean_length(repeats: Sequence[Sequence[Answer]]) -> float:
    """Pooled so that each prompt counts once, however often it was answered."""
    steps = sum(fmean(answer.steps for answer in answers) for answers in repeats)
    return 1 + sum(fmean(answer.accepted for answer in answers) for answers in repeats) / steps
