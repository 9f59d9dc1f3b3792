"""How two runs' answers to the same prompts differ, with intervals.

Requests that are close in time share a queue and a machine's mood, so they are not independent. Intervals come from
leaving out one block of consecutive pairs at a time (Künsch's block jackknife, 1989). Live, a block is a turn.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from msgspec import Struct
from scipy.special import stdtrit

from alh.analysis.windows.table import Ints, number
from alh.experiments.measured import answered
from alh.model.batch import Bools, Floats, Requests
from alh.model.policy import Policy
from alh.model.verdict import Signal

LEAST_PAIRS = 20
_LEAST_BLOCKS = 5
_LEAST_CHANGE_S = 0.001  # of a request; a client's clock shows nothing finer of a server
_RULED_OUT_EFFECTS = 2  # a pass rules out a change of so many minimum effects


class Judgement(StrEnum):
    WORSE = "worse"
    BETTER = "better"
    SAME = "same"
    UNCLEAR = "unclear"  # too noisy to be called worse, or to rule that out


class Difference(Struct, frozen=True, kw_only=True):
    figure: str
    signal: Signal
    prompt_type: str | None  # None: all traffic
    pairs: int
    reference: float  # of a time, the geometric mean
    value: float
    change: float
    interval: tuple[float, float]  # 95%
    is_relative: bool  # whether those two are shares of the reference
    judgement: Judgement


@dataclass(frozen=True)
class _Figure:
    """In each run, a ratio of two sums over the pairs that are `known`."""

    name: str
    signal: Signal
    least_effect: float
    known: Bools
    sums: tuple[Floats, Floats, Floats, Floats]  # above and below, of the reference and then of the other
    is_time: bool = False
    falls_when_worse: bool = False
    times_per_request: float = 1.0

    @property
    def is_relative(self) -> bool:
        return self.is_time or self.signal is Signal.ACCEPTANCE_LENGTH

    def levels(self, sums: Floats) -> Floats:
        """Of both runs, as logarithms where changes are relative."""
        ratios = sums[::2] / sums[1::2]
        return np.log1p(ratios) if self.signal is Signal.ACCEPTANCE_LENGTH else ratios


def paired(reference: Requests, other: Requests) -> tuple[Requests, Requests]:
    """The requests of each that the other also has, in the plan's order."""
    _, ours, theirs = np.intersect1d(reference.prompt_id, other.prompt_id, return_indices=True)
    return reference[ours], other[theirs]


def counts_alike(a: Requests, b: Requests) -> bool:
    """An acceptance length that is estimated from chunks reads a few percent below an exact one."""
    both = a.has_drafts & b.has_drafts
    return bool(((a.counts_estimated == 1) == (b.counts_estimated == 1))[both].all())


def differences(a: Requests, b: Requests, policy: Policy, blocks: int, alpha: float) -> list[Difference]:
    """Of paired requests. `alpha` is the chance that anything is called worse between two runs of one build."""
    names, codes = number(a.prompt_type.tolist())
    places = np.arange(len(a)) * blocks // max(len(a), 1)
    figures = list(_figures(a, b, policy))
    found: list[Difference | None] = []
    for figure in figures:
        share = alpha / 2 / len(figures)
        sums, counts = _by_block(figure, codes * blocks + places, (len(names), blocks))
        found.append(_difference(figure, None, sums.sum(axis=1), counts.sum(axis=0), share))
        for code in sorted(range(len(names)), key=names.__getitem__) if len(names) > 1 else ():
            found.append(_difference(figure, names[code], sums[:, code], counts[code], share / len(names)))
    return list(filter(None, found))


def _figures(a: Requests, b: Requests, policy: Policy) -> Iterator[_Figure]:
    least, ones = policy.minimum_effect, np.ones(len(a))
    both = answered(a) & answered(b)
    first, later = Signal.TIME_TO_FIRST_TOKEN, Signal.TIME_PER_OUTPUT_TOKEN
    tokens = a.output_tokens[a.output_tokens > 1]
    for name, signal, effect, column, per_request in (
        ("latency", later, max(least.time_to_first_token, least.time_per_output_token), "latency_s", 1),
        (first, first, least.time_to_first_token, "ttft_s", 1),
        (later, later, least.time_per_output_token, "time_per_token_s", tokens.mean() if len(tokens) else 1),
    ):
        times_s = getattr(a, column), getattr(b, column)
        logs = [np.log(np.fmax(each, 1e-9)) for each in times_s]
        known = both & (times_s[0] > 0) & (times_s[1] > 0)
        sums = logs[0], ones, logs[1], ones
        yield _Figure(
            str(name), signal, effect, known, sums, is_time=True, times_per_request=float(per_request)
        )
    if counts_alike(a, b):
        signal, known = Signal.ACCEPTANCE_LENGTH, both & a.has_drafts & b.has_drafts
        sums = a.accepted_tokens, a.spec_steps, b.accepted_tokens, b.spec_steps
        yield _Figure(signal.value, signal, least.acceptance_length, known, sums, falls_when_worse=True)
    signal, known = Signal.CACHE_HIT_RATE, both & a.reports_hits & b.reports_hits
    sums = a.cached_tokens, a.prompt_tokens, b.cached_tokens, b.prompt_tokens
    yield _Figure(signal.value, signal, least.cache_hit_rate, known, sums, falls_when_worse=True)
    sums = ones - answered(a), ones, ones - answered(b), ones
    yield _Figure("error_rate", Signal.ERRORS, least.errors, ones > 0, sums)
    known = both & (a.answer_correct >= 0) & (b.answer_correct >= 0)
    sums = ones - a.answer_correct, ones, ones - b.answer_correct, ones
    yield _Figure("wrong_answer_rate", Signal.OUTPUT, least.output, known, sums)


def _by_block(figure: _Figure, cells: Ints, shape: tuple[int, int]) -> tuple[Floats, Ints]:
    """The figure's four sums, and its pairs, for each type and block."""
    cells, size = cells[figure.known], math.prod(shape)
    sums = np.array([np.bincount(cells, each[figure.known], size) for each in figure.sums], dtype=np.float64)
    return sums.reshape(4, *shape), np.bincount(cells, minlength=size).reshape(shape)


def _difference(
    figure: _Figure, name: str | None, sums: Floats, counts: Ints, alpha: float
) -> Difference | None:
    sums = sums[:, counts > 0]
    if counts.sum() < LEAST_PAIRS or (blocks := sums.shape[1]) < _LEAST_BLOCKS:
        return None
    totals = sums.sum(axis=1, keepdims=True)
    before, after = figure.levels(totals)[:, 0].tolist()
    error = math.sqrt((blocks - 1) * np.diff(figure.levels(totals - sums), axis=0).var())

    def changes(tail: float) -> tuple[float, float]:
        margin = -float(stdtrit(blocks - 1, tail)) * error
        low, high = after - before - margin, after - before + margin
        return (math.expm1(low), math.expm1(min(high, 50))) if figure.is_relative else (low, high)

    reference, value = (math.exp(before), math.exp(after)) if figure.is_relative else (before, after)
    change = value / reference - 1 if figure.is_relative else value - reference
    least = figure.least_effect
    if figure.is_time:
        least = max(least, _LEAST_CHANGE_S / figure.times_per_request / reference)
    # Two runs always differ a little as wholes, and among many types one would add chance enough to that.
    sure_beyond = 0.0 if name is None else least / 2
    sign = -1 if figure.falls_when_worse else 1
    least_loss, most_loss = sorted(sign * each for each in changes(alpha))
    if sign * change >= least and least_loss > sure_beyond:
        judgement = Judgement.WORSE
    elif sign * change <= -least and most_loss < -sure_beyond:
        judgement = Judgement.BETTER
    elif sign * change < least and max(sign * each for each in changes(0.025)) < _RULED_OUT_EFFECTS * least:
        judgement = Judgement.SAME
    else:
        judgement = Judgement.UNCLEAR
    return Difference(
        figure=figure.name,
        signal=figure.signal,
        prompt_type=name,
        pairs=int(counts.sum()),
        reference=reference,
        value=value,
        change=change,
        interval=changes(0.025),
        is_relative=figure.is_relative,
        judgement=judgement,
    )
