"""An earlier run, reduced to what a later one is compared with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from alh.analysis.windows.samples import MOMENTS, Key, Sample, Sampler
from alh.analysis.windows.table import Table
from alh.analysis.windows.tally import Sum, Tally
from alh.analysis.windows.ticks import Tick, Ticker
from alh.errors import UsageError
from alh.model.batch import Batch, Floats
from alh.model.records import EventKind, Role, RunInfo
from alh.model.verdict import Signal

LOAD_CLASSES = 72
_CLASSES_PER_DOUBLING = 3
_LOWEST_LOAD = 2**-8
_MAX_PAIRED = 2_000_000
_LEAST_REQUESTS = 100


class Profile:
    """One measure's sums for each stratum and class of load, with no regard to time."""

    def __init__(self) -> None:
        self.table: Table[Key] = Table(LOAD_CLASSES, MOMENTS)

    def add(self, load: float, sample: Sample) -> None:
        load_class = int(_CLASSES_PER_DOUBLING * math.log2(max(load / _LOWEST_LOAD, 1)))
        self.table.add(sample.keys, sample.moments, min(load_class, LOAD_CLASSES - 1))


@dataclass(frozen=True)
class Baseline:
    profiles: dict[Signal, Profile]
    prompt_lengths: Floats | None  # log AL by prompt id, where both runs send the same prompts
    same_documents: bool  # false where another seed gave each type another text
    estimated: bool | None  # whether its counts came from chunks; None where that is unknown
    answers: int
    wrong_answers: int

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
        for tick in _ticks(batches):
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
        if tally[Sum.OK] < _LEAST_REQUESTS:
            raise UsageError(
                f"the baseline has only {tally[Sum.OK]:.0f} successful requests; a comparison needs {_LEAST_REQUESTS}"
            )
        if not profiles:
            raise UsageError("the baseline has no acceptance counts, cache hits or latencies to compare with")
        same_documents = paired or not (info and current)
        estimated = tally[Sum.ESTIMATED] > 0 if marked else None
        return cls(profiles, lengths if paired else None, same_documents, estimated, answers, wrong)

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


def _ticks(batches: Iterable[Batch]) -> Iterator[Tick]:
    ticker, now = None, 0.0
    for batch in batches:
        if any(event.kind is EventKind.COUNTS_UNUSABLE for event in batch.events):
            raise UsageError(
                "the baseline's acceptance counts were unusable: they disagreed with its server's"
            )
        if not batch.is_empty:
            ticker, now = ticker or Ticker(batch.first_moment), batch.last_moment
            yield from ticker.cut(batch.requests[batch.requests.has_role(Role.TRAFFIC)], now)
    if ticker and (last := ticker.flush(now)):
        yield last
