"""Compares a run with an earlier one, type by type, so that a build that is worse from its first request fails."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import ndtri

from alh.analysis.finding_log import FindingLog
from alh.analysis.stats import alpha
from alh.analysis.stats.failures import Failures, at_least
from alh.analysis.stats.measures import Measure, Scale
from alh.analysis.stats.series import Levels
from alh.analysis.trend.schedule import ScanSchedule
from alh.analysis.windows.samples import MOMENTS, Key, Sample, Sampler, sample_of
from alh.analysis.windows.table import Table, number, ratio
from alh.analysis.windows.tally import Sum, Tally
from alh.analysis.windows.ticks import Tick, Ticker
from alh.errors import UsageError
from alh.model.batch import Batch, Bools, Floats
from alh.model.policy import Policy
from alh.model.records import ALL_TRAFFIC, EventKind, Role, RunInfo
from alh.model.verdict import Evidence, Shape, Signal

LOAD_CLASSES = 72  # up to 65,000 requests a second
_CLASSES_PER_DOUBLING = 3  # within a class, the load differs by at most a quarter
_LOWEST_LOAD = 2**-8  # a request in four minutes
_MAX_PAIRED = 2_000_000  # prompts, in 16 MB
_LEAST_BASELINE = 100  # successful requests
_SIGNALS = 5  # that share the false-alarm rate
_LEAST_REQUESTS = 20  # for a mean that is near normal
_LEAST_AT_A_LOAD = 50  # requests, to know what that load costs
_OTHER_DOCUMENT_SD = 0.04  # the least that a type's level is taken to move with another seed


class Profile:
    """One measure's sums for each stratum and class of load, with no regard to time."""

    def __init__(self) -> None:
        self.table: Table[Key] = Table(LOAD_CLASSES, MOMENTS)

    def add(self, load: float, sample: Sample) -> None:
        load_class = int(_CLASSES_PER_DOUBLING * math.log2(max(load / _LOWEST_LOAD, 1)))
        self.table.add(sample.keys, sample.moments, min(load_class, LOAD_CLASSES - 1))


@dataclass(frozen=True)
class Baseline:
    """An earlier run, reduced to what a later one is compared with."""

    profiles: dict[Signal, Profile]
    prompt_lengths: Floats | None  # log AL by prompt id, where both runs send the same prompts
    same_documents: bool  # false where another seed gave each type another text
    estimated: bool | None  # whether its counts came from chunks; None where that is unknown
    answers: int
    wrong_answers: int
    doubts: dict[Signal, str]  # of a log: what it holds and could not give

    def __deepcopy__(self, _: object) -> Baseline:
        return self  # nothing changes it

    @classmethod
    def of(cls, batches: Iterable[Batch], info: RunInfo | None, current: RunInfo | None) -> Baseline:
        """`info` describes the earlier run and `current` the later one; a request log has none."""
        paired = bool(info and current and info.prompts_digest == current.prompts_digest)
        if info and current:
            _check_alike(info, current)
        profiles: dict[Signal, Profile] = {}
        lengths = np.full(_MAX_PAIRED if paired else 0, np.nan)
        sampler, tally = Sampler(), Tally()
        answers = wrong = 0
        marked = False
        doubts: dict[Signal, str] = {}
        for tick in _ticks(batches, doubts):
            r = tick.requests
            tally.add(tick)
            for signal, sample in sampler.samples(tick).items():
                profiles.setdefault(signal, Profile()).add(tick.load, sample)
            drafted = tick.ok & r.has_drafts
            known = drafted & (r.prompt_id >= 0) & (r.prompt_id < len(lengths))
            lengths[r.prompt_id[known].astype(np.intp)] = np.log1p(
                r.accepted_tokens[known] / r.spec_steps[known]
            )
            marked |= bool((r.counts_estimated[drafted] >= 0).any())
            answers += int((r.answer_correct >= 0).sum())
            wrong += int((r.answer_correct == 0).sum())
        if tally[Sum.OK] < _LEAST_BASELINE:
            raise UsageError(
                f"the baseline has only {tally[Sum.OK]:.0f} successful requests; a comparison needs {_LEAST_BASELINE}"
            )
        if not profiles:
            raise UsageError("the baseline has no acceptance counts, cache hits or latencies to compare with")
        same_documents = paired or not (info and current)
        estimated = tally[Sum.ESTIMATED] > 0 if marked else None
        return cls(profiles, lengths if paired else None, same_documents, estimated, answers, wrong, doubts)

    def check_counts(self, estimated: bool) -> None:
        """Whether a run's counts are estimated shows only in its records, so this comes after `of`."""
        if self.estimated is not None and estimated != self.estimated:
            ours, theirs = ("estimated", "exact") if estimated else ("exact", "estimated")
            raise UsageError(
                f"cannot compare this run's {ours} acceptance counts with the baseline's {theirs} ones: "
                "an estimate from stream chunks reads a few percent low. Take a baseline on a server that counts alike"
            )


def _check_alike(info: RunInfo, current: RunInfo) -> None:
    if info.model != current.model:
        raise UsageError(
            f"cannot compare runs of different models: the baseline ran {info.model!r}, not {current.model!r}"
        )
    if info.workload_digest != current.workload_digest:
        raise UsageError(
            f"cannot compare runs of different workloads: the baseline's ({info.workload_name}) and this "
            f"run's ({current.workload_name}) differ in content, API, types or lengths"
        )


def _ticks(batches: Iterable[Batch], doubts: dict[Signal, str]) -> Iterator[Tick]:
    """Fills `doubts` on the way."""
    ticker, now = None, 0.0
    for batch in batches:
        doubts |= {Signal(event.signal): event.message for event in batch.events if event.signal}
        if any(event.kind is EventKind.COUNTS_UNUSABLE for event in batch.events):
            raise UsageError(
                "the baseline's acceptance counts were unusable: they disagreed with its server's"
            )
        if not batch.is_empty:
            ticker, now = ticker or Ticker(batch.first_moment), batch.last_moment
            yield from ticker.cut(batch.requests[batch.requests.has_role(Role.TRAFFIC)], now)
    if ticker and (last := ticker.flush(now)):
        yield last


@dataclass(frozen=True)
class _Differences:
    """One entry for each stratum."""

    names: list[str]
    level: Floats  # in the baseline
    loss: Floats
    variance: Floats
    count: Floats


class BaselineCheck:
    def __init__(
        self, baseline: Baseline, measures: list[Measure], policy: Policy, finding_log: FindingLog
    ) -> None:
        self.compared: set[Signal] = set()
        self._baseline = baseline
        self._measures = {m.signal: m for m in measures if m.signal in baseline.profiles}
        self._policy = policy
        self._finding_log = finding_log
        self._report = partial(finding_log.alert, evidence=Evidence.BASELINE_RUN, shape=Shape.LEVEL)
        self._profiles = {signal: Profile() for signal in self._measures}
        self._paired = Profile()
        self._schedule = ScanSchedule()
        self._names = {name for profile in baseline.profiles.values() for name, _ in profile.table.keys}
        self._requests = 0
        self._shares_types = False

    def add(self, tick: Tick, samples: dict[Signal, Sample], answers: Failures) -> None:
        self._requests += len(tick.codes)
        self._shares_types |= not self._names.isdisjoint(tick.names)
        if not self._shares_types and self._requests >= 300:
            raise UsageError("cannot compare these runs: the baseline has none of this run's prompt types")
        for signal in self._profiles.keys() & samples.keys():
            self._profiles[signal].add(tick.load, samples[signal])
        if (lengths := self._baseline.prompt_lengths) is not None and Signal.ACCEPTANCE_LENGTH in samples:
            r = tick.requests
            known = tick.ok & (r.prompt_id >= 0) & (r.prompt_id < len(lengths))
            before = lengths[np.where(known, r.prompt_id, 0).astype(np.intp)]
            changes = np.log1p(ratio(np.fmax(r.accepted_tokens, 0), r.spec_steps, np.nan)) - before
            if sample := sample_of(tick, known & (r.accepted_tokens >= 0), changes, np.ones(len(r))):
                self._paired.add(tick.load, sample)
        if self._schedule.is_due(tick, len(tick.codes)):
            self.judge(tick.end_s, answers)

    def drop(self, signal: Signal) -> None:
        self._measures.pop(signal, None)
        self.compared.discard(signal)

    def judge(self, now_s: float, answers: Failures) -> None:
        chance = alpha.at_scan(self._policy, alpha.BASELINE_RUN / _SIGNALS, self._schedule.spans)
        for measure in self._measures.values():
            differences = self._differences(measure)
            if differences.count.sum() >= _LEAST_REQUESTS:
                self.compared.add(measure.signal)
                self._judge_measure(measure, differences, chance, now_s)
        then, now = self._baseline, answers
        if then.answers and now.trials:
            before, after = then.wrong_answers / then.answers, now.events / now.trials
            share = now.trials / (now.trials + then.answers)
            unlikely = (
                at_least(np.array(now.events), np.array(now.events + then.wrong_answers), share) < chance
            )
            if unlikely and after - before >= self._policy.minimum_effect.output:
                message = f"All traffic: {after:.1%} of answers are wrong, against {before:.1%} in the baseline run."
                self._report(Signal.OUTPUT, now_s, message, baseline=before, current=after)

    def note(self) -> str:
        labels = [m.label for m in self._measures.values() if m.signal in self.compared]
        lacking = [m.label for m in self._measures.values() if m.signal not in self.compared]
        how = "paired by prompt" if self._paired.table.keys else "by type"
        text = f"Compared with the baseline run, {how}: {', '.join(labels) or 'nothing'}."
        return text + (
            f" Too little was alike, at like load, to compare {', '.join(lacking)}." if lacking else ""
        )

    def lacks(self, signal: Signal) -> bool:
        """Whether the baseline has this signal and the comparison could not be made."""
        return signal in self._measures and signal not in self.compared

    def _differences(self, measure: Measure) -> _Differences:
        then = self._baseline.profiles[measure.signal].table
        then_totals = then.cells.sum(axis=0)
        before = Levels.of(then_totals[None], measure)
        is_paired = measure.signal is Signal.ACCEPTANCE_LENGTH and bool(self._paired.table.keys)
        now = (self._paired if is_paired else self._profiles[measure.signal]).table
        columns = then.find(now.keys)
        cost, comparable = _load_costs(then.cells, before, measure)
        cells = now.cells[comparable]
        totals = cells.sum(axis=0)
        after = Levels.of(totals[None], replace(measure, scale=Scale.LOG) if is_paired else measure)
        level = before.mean[columns]
        variance = after.variance * ratio(totals[3], totals[1] ** 2)
        if is_paired:
            loss = -np.expm1(after.mean)
        else:
            loss = (after.mean - level) / measure.unit(level)
            variance = variance + (before.variance * ratio(then_totals[3], then_totals[1] ** 2))[columns]
        # A higher load than the baseline's excuses what it cost there. A lower one earns nothing.
        loss -= np.maximum(ratio(cost[comparable] @ cells[:, 1], totals[1]), 0)
        count = np.where(columns >= 0, np.minimum(after.count, before.count[columns]), 0)
        return _Differences([name for name, _ in now.keys], level, loss, variance, count)

    def _judge_measure(self, measure: Measure, found: _Differences, chance: float, now_s: float) -> None:
        names, codes = number(found.names)
        count = np.bincount(codes, found.count)
        level, loss = (ratio(np.bincount(codes, found.count * x), count) for x in (found.level, found.loss))
        variance = ratio(np.bincount(codes, found.count**2 * found.variance), count**2)
        # Runs differ by more than sampling error: by the wander of both, and by the text that a seed gives.
        between_runs = (2 if measure.engine_wide else 1) ** 2 * 2 * measure.slow_sd**2
        if self._paired.table.keys and measure.signal is Signal.ACCEPTANCE_LENGTH:
            between_runs /= 4
        elif not self._baseline.same_documents:
            spread = np.std(level[count > 0] / abs(measure.unit(np.array(np.average(level, weights=count)))))
            variance = variance + 2 * max(float(spread), _OTHER_DOCUMENT_SD) ** 2

        def report(name: str | None, level: float, loss: float) -> None:
            before, after = measure.value(level), measure.value(level, loss)
            subject = "All traffic" if name is None else name
            message = f"{subject}: {measure.label} went from the baseline run's {measure.show_change(before, after)}."
            self._report(measure.signal, now_s, message, prompt_type=name, baseline=before, current=after)

        if not measure.engine_wide and names != [ALL_TRAFFIC]:
            limit = np.maximum(
                -ndtri(chance / 2 / len(names)) * np.sqrt(variance + between_runs), measure.min_effect
            )
            for index in np.flatnonzero((count >= _LEAST_REQUESTS) & (loss >= limit)):
                report(names[index], level[index], loss[index])
        weights = ratio((count > 0) * 1.0, variance + between_runs)
        weights /= weights.sum()
        error = math.sqrt(
            weights**2 @ variance + between_runs * (1 if measure.engine_wide else 0.25 + weights @ weights)
        )
        settled = now_s >= measure.hold_s / 5  # a server's first requests are slow in any run
        large = weights @ loss >= max(-ndtri(chance / 2) * error, measure.min_effect)
        if large and (settled or weights @ loss > 1) and not self._finding_log.about(measure.signal):
            report(None, float(weights @ level), float(weights @ loss))


def _load_costs(cells: Floats, levels: Levels, measure: Measure) -> tuple[Floats, Bools]:
    """For each class of load: the baseline's loss at the nearest load no lower, and whether it has one."""
    count, w, wy = cells[:, 0].sum(axis=1), cells[:, 1], cells[:, 2]
    losses = ratio(((wy - levels.mean * w) / measure.unit(levels.mean)).sum(axis=1), w.sum(axis=1))
    seen = np.flatnonzero(count >= min(_LEAST_AT_A_LOAD, count.max()))
    classes = np.arange(len(count))
    nearest = seen[np.minimum(seen.searchsorted(classes), len(seen) - 1)]
    # Latency depends on load too steeply to go beyond the next class. A faster closed loop does get there.
    return losses[nearest], classes <= seen[-1] + (1 if measure.engine_wide else len(count))
