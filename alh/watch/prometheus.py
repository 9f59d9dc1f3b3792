"""`--prometheus`: turns what a Prometheus has stored into the scrapes that alh would have made itself.

History and the present are read alike: the last sample of every series in each step of a range query.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

import aiohttp
import msgspec

from alh.errors import UsageError
from alh.load.endpoint import Endpoint, describe_failure, read_at_most
from alh.load.metric_names import ENGINE_NAMES, PROCESS_NAMES, ReplicaSamples
from alh.records import Scrape
from alh.watch.options import PrometheusOptions
from alh.watch.recorder import Recorder

TOKEN_VARIABLE = "ALH_PROMETHEUS_TOKEN"
_READ_UNTIL = "prometheus read until"
_HISTORY_STEPS = 1000
_STEPS_PER_QUERY = 50  # Prometheus allows 11,000, but a fleet has thousands of series
_LONGEST_SETTLING_S = 10.0  # a sample bears the time when its scrape began, and is stored when that ends
_TIMEOUT_S = 120
_MAX_BYTES = 256 * 2**20
_Result = TypeVar("_Result")


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []


class _Data(msgspec.Struct, Generic[_Result]):
    result: _Result


class _Answer(msgspec.Struct, Generic[_Result]):
    data: _Data[_Result]


class _QueryError(Exception):
    def __init__(self, problem: str, is_lasting: bool = False) -> None:
        super().__init__(problem)
        self.is_lasting = is_lasting  # asking again will not help


def queries(options: PrometheusOptions, step_ms: int) -> tuple[str, str]:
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
        self,
        options: PrometheusOptions,
        endpoint: Endpoint,
        session: aiohttp.ClientSession,
        recorder: Recorder,
        interval_s: float,
    ) -> None:
        self._options = options
        self._endpoint = endpoint
        self._session = session
        self._recorder = recorder
        self._interval_ms = self._step_ms = round(interval_s * 1000)
        self._until_ms = recorder.store.recall(_READ_UNTIL, int)
        self._goal_ms = 0
        self._has_answered = self._has_series = self._is_failing = False

    async def read(self) -> bool:
        """Takes the next steps, and returns whether more are waiting. An outage is made up for afterwards."""
        try:
            has_more = await self._read_steps()
        except _QueryError as error:
            message = f"{self._endpoint.url} could not be queried ({self._endpoint.printable(str(error))})"
            if error.is_lasting and not self._has_answered:
                raise UsageError(message) from None
            if not self._is_failing:
                self._recorder.note(f"{message}.")
            self._is_failing = True
            return False
        if not (has_more or self._has_series or self._has_answered):
            self._recorder.note("Prometheus has no metrics of an engine yet; check its targets and --match.")
        self._is_failing = False
        self._has_answered |= self._has_series or not has_more
        return has_more

    async def _read_steps(self) -> bool:
        if self._until_ms is None or self._until_ms + self._step_ms > self._goal_ms:
            # By its own clock: ours may be ahead, where nothing is ever stored yet.
            now, _ = await self._ask("query", {"query": "time()"}, _Answer[tuple[float, str]])
            self._goal_ms = round((now - min(_LONGEST_SETTLING_S, self._interval_ms / 500)) * 1000)
            if self._until_ms is None:
                self._until_ms = self._goal_ms - round(self._options.since_s * 1000) - self._interval_ms
            behind_ms = self._goal_ms - self._until_ms
            self._step_ms = self._interval_ms * max(
                1, math.ceil(behind_ms / _HISTORY_STEPS / self._interval_ms)
            )
        steps = min((self._goal_ms - self._until_ms) // self._step_ms, _STEPS_PER_QUERY)
        if steps <= 0:
            return False
        end_ms = self._until_ms + steps * self._step_ms
        span = {"start": self._until_ms + self._step_ms, "end": end_ms, "step": self._step_ms}
        form = {name: f"{milliseconds / 1000:.3f}" for name, milliseconds in span.items()}
        series = []
        for query in queries(self._options, self._step_ms):
            series += await self._ask("query_range", {**form, "query": query}, _Answer[list[_Series]])
        for scrape in _scrapes(series, self._options.replica_labels):
            self._recorder.add(scrape)
        self._has_series |= bool(series)
        self._until_ms = end_ms
        self._recorder.store.remember(_READ_UNTIL, end_ms)
        return end_ms + self._interval_ms <= self._goal_ms

    async def _ask(self, route: str, form: dict[str, str], kind: type[_Answer[_Result]]) -> _Result:
        url = f"{self._endpoint.url}/api/v1/{route}"
        try:
            async with self._session.get(
                url,
                params=form,
                headers=self._endpoint.headers_for(url),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
            ) as response:
                body = await read_at_most(response, _MAX_BYTES)
        except (aiohttp.ClientError, OSError) as error:
            raise _QueryError(describe_failure(error)) from None
        if response.status in (401, 403):
            raise _QueryError(f"HTTP {response.status}; set {TOKEN_VARIABLE}", is_lasting=True)
        if response.status != 200:
            problem = f"HTTP {response.status}: {body[:1000].decode(errors='replace')}"
            raise _QueryError(problem, is_lasting=response.status in (400, 404, 405))
        if len(body) == _MAX_BYTES:
            raise _QueryError(f"the answer is over {_MAX_BYTES >> 20} MiB; use --match", is_lasting=True)
        try:
            return msgspec.json.decode(body, type=kind).data.result
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise _QueryError("it does not answer like Prometheus", is_lasting=True) from None


def _scrapes(series: Iterable[_Series], replica_labels: Sequence[str]) -> list[Scrape]:
    moments: defaultdict[tuple[float, str], defaultdict[str, ReplicaSamples]] = defaultdict(
        lambda: defaultdict(ReplicaSamples)
    )
    for each in series:
        labels = each.metric
        name, job = labels.get("__name__", ""), labels.get("job", "")
        if not (replica := "/".join(labels[label] for label in replica_labels if label in labels)):
            known = ", ".join(sorted(labels.keys() - {"__name__"}))
            problem = f"{name} has no label {replica_labels[0]}; give --replica-label one of: {known}"
            raise _QueryError(problem, is_lasting=True)
        for at, value in each.values:
            moments[at, replica][job].add(name, labels, float(value))
    # A replica that two jobs scrape counts once.
    return [s for (at, replica), jobs in moments.items() for s in jobs[min(jobs)].scrapes(at, replica)]
