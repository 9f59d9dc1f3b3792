"""`--prometheus`: turns what a Prometheus has stored into the scrapes that alh would have made itself.

History and the present are read alike: the last sample of every series in each step of a range query.
"""

import asyncio
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from alh.errors import UsageError
from alh.load.metric_names import ENGINE_NAMES, PROCESS_NAMES, ReplicaSamples
from alh.records import Scrape
from alh.watch.options import PrometheusOptions
from alh.watch.pod_memory import PodMemory, memory_queries
from alh.watch.prometheus_api import PrometheusApi, QueryError, Series, TooLargeError
from alh.watch.recorder import Recorder

_READ_UNTIL = "prometheus read until"
_HISTORY_STEPS = 1000
_STEPS_PER_QUERY = 50  # Prometheus allows 11,000, but a fleet has thousands of series
# A sample bears the time when its scrape began. It is stored when that ends, or later by remote write.
_LONGEST_SETTLING_MS = 30_000
_BLIND_MS = 300_000


def _queries(options: PrometheusOptions, step_ms: int) -> tuple[str, str]:
    """For the engines' series, and for those of the processes that export them."""
    # A JSON string is a PromQL string too. Windows are a millisecond short, so that none shares a sample.
    labels = "".join(f",{name}={json.dumps(value, ensure_ascii=False)}" for name, value in options.match)
    engines, processes = (
        f'last_over_time({{__name__=~"{names}"{labels}}}[{step_ms - 1}ms])'
        for names in (ENGINE_NAMES, PROCESS_NAMES)
    )
    return engines, f"{processes} and on (job, instance) {engines}"


class PrometheusSource:
    def __init__(
        self, options: PrometheusOptions, api: PrometheusApi, recorder: Recorder, interval_s: float
    ) -> None:
        self._options = options
        self._api = api
        self._recorder = recorder
        self._interval_ms = self._step_ms = round(interval_s * 1000)
        self._steps_per_query = _STEPS_PER_QUERY
        self._until_ms = recorder.store.recall(_READ_UNTIL, int)
        self._goal_ms = 0
        self._series_seen_ms = -math.inf
        self._trouble: str | None = None

    async def read(self) -> bool:
        """Takes the next steps, and returns whether more are waiting. An outage is made up for afterwards."""
        try:
            if await self._read_steps():
                return True
        except QueryError as error:
            if isinstance(error, TooLargeError) and self._steps_per_query > 1:
                self._steps_per_query //= 2
                return True
            message = f"{self._api.url} could not be queried ({error})"
            if error.is_lasting and self._series_seen_ms < 0 and self._trouble is None:
                raise UsageError(message) from None
            self._set_trouble("failing", f"{message}.")
            return False
        self._recorder.go_live()
        if self._goal_ms - self._series_seen_ms > max(_BLIND_MS, 2 * self._step_ms):
            self._set_trouble(
                "blind", "Prometheus has no recent metrics of an engine; check its targets and --match."
            )
        elif self._trouble:
            self._trouble = None
            self._recorder.display.phase("Prometheus has the fleet's metrics again")
        return False

    def _set_trouble(self, trouble: str, message: str) -> None:
        if trouble != self._trouble:
            self._trouble = trouble
            self._recorder.note(message)

    async def _read_steps(self) -> bool:
        if self._until_ms is None or self._until_ms + self._step_ms > self._goal_ms:
            self._until_ms = await self._aim()
        steps = min((self._goal_ms - self._until_ms) // self._step_ms, self._steps_per_query)
        if steps <= 0:
            return False
        start_ms, end_ms = self._until_ms + self._step_ms, self._until_ms + steps * self._step_ms
        series = []
        for query in _queries(self._options, self._step_ms):
            series += await self._api.query_range(query, start_ms, end_ms, self._step_ms)
        memory = PodMemory()
        for query in memory_queries(series, self._step_ms):
            memory.add(await self._api.query_range(query, start_ms, end_ms, self._step_ms))
        found = _scrapes(series, self._options.replica_labels, memory)
        for at, scrapes in groupby(found, lambda s: s.observed_at):
            for scrape in scrapes:
                self._recorder.add(scrape)
            self._series_seen_ms = round(at * 1000)
            self._recorder.store.remember(_READ_UNTIL, self._series_seen_ms)
            self._recorder.flush()
            await asyncio.sleep(0)  # lets the exporter answer during a fleet's history
        self._until_ms = end_ms
        self._recorder.store.remember(_READ_UNTIL, end_ms)
        return end_ms + self._interval_ms <= self._goal_ms

    async def _aim(self) -> int:
        """Sets the moment to read up to, and a step that gets there soon. Returns the moment to go on from."""
        interval_ms = self._interval_ms
        # By its own clock: ours may be ahead, where nothing is ever stored yet.
        self._goal_ms = await self._api.now_ms() - min(_LONGEST_SETTLING_MS, 2 * interval_ms)
        from_ms = self._until_ms or self._goal_ms - round(self._options.since_s * 1000) - interval_ms
        self._step_ms = interval_ms * max(
            1, math.ceil((self._goal_ms - from_ms) / _HISTORY_STEPS / interval_ms)
        )
        return from_ms


def _scrapes(series: Iterable[Series], replica_labels: Sequence[str], memory: PodMemory) -> list[Scrape]:
    owners = {}
    moments: defaultdict[tuple[float, str], defaultdict[str, ReplicaSamples]] = defaultdict(
        lambda: defaultdict(ReplicaSamples)
    )
    for each in series:
        labels = each.metric
        name, job = labels.get("__name__", ""), labels.get("job", "")
        if not (replica := "/".join(labels[label] for label in replica_labels if label in labels)):
            known = ", ".join(sorted(labels.keys() - {"__name__"}))
            problem = f"{name} has no label {replica_labels[0]}; give --replica-label one of: {known}"
            raise QueryError(problem, is_lasting=True)
        for at, value in each.values:
            moments[at, replica][job].add(name, labels, float(value))
            owners[at, replica] = labels
    # A replica that two jobs scrape counts once.
    return [
        replace(scrape, pod_memory_bytes=memory.bytes_of(owners[at, replica], at))
        for (at, replica), jobs in sorted(moments.items())
        for scrape in jobs[min(jobs)].scrapes(at, replica)
    ]
