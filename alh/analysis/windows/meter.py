"""The traffic's throughput and latencies, for each type and for the run. docs/performance.md defines them."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from alh.analysis.stats.histograms import Histograms
from alh.analysis.windows.table import MAX_KEYS, Ints, Table
from alh.analysis.windows.ticks import Tick
from alh.model.batch import Bools, Floats, Requests
from alh.model.chunk_gaps import unpack_gaps
from alh.model.performance import Distribution, Performance, Timing
from alh.model.slo import Slo

_PERCENTILES = (50, 90, 95, 99)
_UNLISTED = MAX_KEYS  # the row of the types that the table has no room for
_UNPACKED_AT_ONCE = 500  # answers, each of which may have thousands of chunks


class _Sum(IntEnum):
    SENT = 0
    OK = 1
    GOOD = 2
    OUTPUT_TOKENS = 3
    PROMPT_TOKENS = 4


class Attainment(NamedTuple):
    """How the traffic did against one SLO."""

    slo: Slo
    value_s: float  # NaN with no samples
    samples: int
    misses: int  # samples over the limit


class Meter:
    def __init__(self, slos: Sequence[Slo]) -> None:
        self._slos = slos
        self._misses = dict.fromkeys(slos, 0)
        self._types: Table[str] = Table(len(_Sum))
        self._totals: Floats = np.zeros(len(_Sum))
        self._times = {timing: Histograms() for timing in Timing}
        self._starts_at: list[float] = []
        self._stretches: dict[
            int, tuple[float, float]
        ] = {}  # after each start: its first send and last answer

    def start_traffic(self, at: float) -> None:
        """The pause before it, as in a run that was resumed, counts towards no rate."""
        self._starts_at.append(at)

    def add(self, tick: Tick) -> None:
        r, ok = tick.requests, tick.ok
        self._extend_stretches(r)
        amounts = np.zeros((len(_Sum), len(tick.names)))
        amounts[_Sum.SENT], amounts[_Sum.OK] = tick.by_type(np.ones(len(r))), tick.by_type(ok)
        for which, tokens in ((_Sum.OUTPUT_TOKENS, r.output_tokens), (_Sum.PROMPT_TOKENS, r.prompt_tokens)):
            amounts[which] = tick.by_type(np.where(ok & (tokens > 0) & (tokens < math.inf), tokens, 0))
        columns = self._types.add(tick.names, amounts)
        if self._types.overflowed:
            self._unlist_displaced(columns, amounts[_Sum.SENT])
        rows, good = np.where(columns < 0, _UNLISTED, columns)[tick.codes], ok.copy()
        for timing, times_s, owners in _timings(r, ok):
            self._times[timing].add(rows[owners], times_s)
            for slo in self._slos:
                if slo.timing is timing:
                    self._misses[slo] += int((times_s > slo.limit_s).sum())
                    good &= ~_misses(slo, times_s, owners, len(r))
        amounts[_Sum.GOOD] = tick.by_type(good)
        self._types.cells[_Sum.GOOD, columns[columns >= 0]] += amounts[_Sum.GOOD, columns >= 0]
        self._totals = self._totals + amounts.sum(axis=1)

    def overall(self) -> Performance | None:
        """None if there was no traffic."""
        if not self._totals[_Sum.SENT]:
            return None
        pooled = {timing: times.pooled() for timing, times in self._times.items()}
        return next(self._performances(self._totals[:, None], pooled))

    def by_type(self) -> dict[str, Performance]:
        return dict(zip(self._types.keys, self._performances(self._types.cells, self._times), strict=True))

    def attainments(self) -> Iterator[Attainment]:
        for slo in self._slos:
            [(count, mean_s, percentile_s)] = (
                self._times[slo.timing].pooled().figures(1, [slo.percentile or 0])
            )
            value_s = mean_s if slo.percentile is None else percentile_s
            yield Attainment(slo, float(value_s), int(count), self._misses[slo])

    def _extend_stretches(self, r: Requests) -> None:
        numbers, ended_at = np.searchsorted(self._starts_at, r.timestamp, side="right"), r.observed_at
        for number in np.unique(numbers).tolist():
            first, last = self._stretches.get(number, (math.inf, -math.inf))
            inside = numbers == number
            self._stretches[number] = min(first, r.timestamp[inside].min()), max(last, ended_at[inside].max())

    def _unlist_displaced(self, columns: Ints, sent: Floats) -> None:
        """A column that holds this tick's requests alone may have been another type's."""
        listed = columns >= 0
        if len(new := columns[listed][self._types.cells[_Sum.SENT, columns[listed]] == sent[listed]]):
            for times in self._times.values():
                times.move(new, _UNLISTED)

    def _performances(self, sums: Floats, times: dict[Timing, Histograms]) -> Iterator[Performance]:
        duration_s = float(sum(last - first for first, last in self._stretches.values()))
        tables = {
            timing: each.figures(sums.shape[1], _PERCENTILES).tolist() for timing, each in times.items()
        }
        # An SLO on a figure that the records lack would pass every request.
        has_goodput = self._slos and all(
            each.samples or not self._totals[_Sum.OK] for each in self.attainments()
        )

        def rate(amount: float) -> float | None:
            return amount / duration_s if duration_s > 0 else None

        for row, (_, ok, good, output_tokens, prompt_tokens) in enumerate(sums.T.tolist()):
            yield Performance(
                duration_s=duration_s,
                requests_per_s=rate(ok),
                output_tokens_per_s=rate(output_tokens) if output_tokens or not ok else None,
                prompt_tokens_per_s=rate(prompt_tokens) if prompt_tokens or not ok else None,
                goodput_rps=rate(good) if has_goodput else None,
                **{f"{timing}_s": _distribution(*table[row]) for timing, table in tables.items()},
            )


def _distribution(
    count: float, mean: float, p50: float, p90: float, p95: float, p99: float
) -> Distribution | None:
    return Distribution(count=int(count), mean=mean, p50=p50, p90=p90, p95=p95, p99=p99) if count else None


def _timings(r: Requests, ok: Bools) -> Iterator[tuple[Timing, Floats, Ints]]:
    """Times of the successful requests, each with the place of its request."""
    owners = np.flatnonzero(ok)
    yield Timing.TTFT, r.ttft_s[owners], owners
    yield Timing.TIME_PER_OUTPUT_TOKEN, r.time_per_token_s[owners], owners
    yield Timing.LATENCY, r.latency_s[owners], owners
    yield Timing.QUEUED, np.maximum(r.timestamp - r.due_at, 0)[owners], owners
    owners = owners[r.chunk_gaps[owners].astype(bool)]
    for start in range(0, len(owners), _UNPACKED_AT_ONCE):
        some = owners[start : start + _UNPACKED_AT_ONCE]
        gaps_s, places = unpack_gaps(r.chunk_gaps[some])
        yield Timing.CHUNK_GAP, gaps_s, some[places]


def _misses(slo: Slo, times_s: Floats, owners: Ints, requests: int) -> Bools:
    """For each request, whether the SLO fails on its own times: its one latency, or all its gaps."""
    if slo.percentile is None:
        return np.bincount(owners, times_s - slo.limit_s, requests) > 0
    allowed = np.bincount(owners, minlength=requests) * (1 - slo.percentile / 100)
    return np.bincount(owners, times_s > slo.limit_s, requests) > allowed
