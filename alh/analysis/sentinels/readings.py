"""One type's sentinel answers, and how to compare two sets of them prompt by prompt."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from msgspec import Struct
from msgspec.structs import replace

from alh.analysis.sentinels.loads import QUIET
from alh.model.records import RequestRecord
from alh.model.token_trace import divergence

_LEAST_COMMON_SHARE = 0.25


class Answer(Struct, frozen=True):
    steps: float  # zero where there are no counts
    accepted: float
    text_crc: float | None
    trace: str | None = None  # a packed `TokenTrace`
    is_degenerate: bool = False

    @classmethod
    def of(cls, r: RequestRecord) -> Answer:
        return cls(
            r.spec_steps or 0, r.accepted_tokens or 0, r.text_crc, r.token_trace, bool(r.is_degenerate)
        )

    @property
    def log_length(self) -> float:
        return math.log1p(self.accepted / self.steps)


@dataclass
class Reading:
    """One pass over a type's prompts."""

    sweep: int
    at_s: float
    load: int  # a level of `Loads`
    answers: dict[int, Answer] = field(default_factory=dict)

    @property
    def quiet(self) -> bool:
        return self.load == QUIET

    def __deepcopy__(self, _: object) -> Reading:
        return Reading(self.sweep, self.at_s, self.load, dict(self.answers))  # answers are immutable


@dataclass(frozen=True)
class Comparison:
    prompts: int
    same_text: bool
    before: float  # pooled AL
    after: float
    fall: float  # the mean over prompts, in log AL
    common_share: float  # of the tokens, that came before a fork; the figures above allow for it
    load: int  # the highest of the later readings

    @property
    def loss(self) -> float:
        return 1 - self.after / self.before


def pooled_length(answers: Sequence[Answer]) -> float | None:
    steps = sum(answer.steps for answer in answers)
    return 1 + sum(answer.accepted for answer in answers) / steps if steps else None


def up_to_fork(answer: Answer, first: Answer) -> tuple[Answer, float]:
    """The answer as if it had gone on as the first did, and the share of it that is its own.

    Another text has another AL, so only the steps before a fork can be compared. That takes logprobs.
    """
    moved = divergence(first.trace, answer.trace) if answer.text_crc != first.text_crc else None
    if moved is None or moved.extra_steps is None:
        return answer, 1.0
    extra = max(min(moved.extra_steps, first.accepted), 1 - first.steps)
    return replace(first, steps=first.steps + extra, accepted=first.accepted - extra), moved.common_share


def compare(before: Sequence[Reading], after: Sequence[Reading]) -> Comparison | None:
    """Prompts whose text changed and cannot be cut at its fork are left out, unless most of them are so."""
    whole, cut, shares = [], [], []
    for prompt in after[-1].answers:
        old, new = (
            [r.answers[prompt] for r in readings if prompt in r.answers and r.answers[prompt].steps]
            for readings in (before, after)
        )
        if old and len(new) == len(after):
            whole.append((old, new))
            answers, own = zip(*(up_to_fork(answer, old[0]) for answer in old + new), strict=True)
            if len({answer.text_crc for answer in answers}) == 1:
                cut.append((list(answers[: len(old)]), list(answers[len(old) :])))
                shares.append(fmean(own[len(old) :]))
    if not whole:
        return None
    same_text = 2 * len(cut) >= len(whole) and fmean(shares) >= _LEAST_COMMON_SHARE
    pairs, share = (cut, fmean(shares)) if same_text else (whole, 1.0)
    was, now = (_mean_length(side) for side in zip(*pairs, strict=True))
    fall = fmean(fmean(a.log_length for a in old) - fmean(a.log_length for a in new) for old, new in pairs)
    return Comparison(
        prompts=len(pairs),
        same_text=same_text,
        before=was,
        after=now if share == 1 else was / max(1 + (was / now - 1) / share, share),  # steps are what add up
        fall=fall / share,
        common_share=share,
        load=max(reading.load for reading in after),
    )


def _mean_length(repeats: Sequence[Sequence[Answer]]) -> float:
    """Pooled so that each prompt counts once, however often it was answered."""
    steps = sum(fmean(answer.steps for answer in answers) for answers in repeats)
    return 1 + sum(fmean(answer.accepted for answer in answers) for answers in repeats) / steps
