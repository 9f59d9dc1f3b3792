"""What this run is, and how well alh itself keeps up."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NoReturn

from prometheus_client.core import Metric

from alh import __version__
from alh.alerts.alert import label_value
from alh.alerts.receiver import Receiver
from alh.exporter.families import family, single
from alh.model.batch import Batch
from alh.model.records import Pulse, Role

_BEAT_S = 0.25
_BEATS_KEPT = 240


class StatusMetrics:
    def __init__(self, command: str, receivers: Sequence[Receiver]) -> None:
        self._info = {"command": command, "version": __version__}
        self._receivers = receivers
        self._started_at = time.time()
        self._restarts = self._unsent = 0
        self._pulse: Pulse | None = None
        self._last_evidence_at = 0.0
        self._last_judged_at: float | None = None
        self._loop_lags_s: deque[float] = deque(maxlen=_BEATS_KEPT)

    def describe(self, model: str, workload: str) -> None:
        self._info |= {"model": label_value(model), "workload": label_value(workload)}

    def add(self, batch: Batch, restarts: int) -> None:
        self._restarts += restarts
        self._pulse = batch.pulses[-1] if batch.pulses else self._pulse
        requests, unsent = batch.requests, batch.requests.has_role(Role.UNSENT)
        self._unsent += int(unsent.sum())
        # A failed scrape, or a sentinel that got no answer, shows nothing of the server.
        answered_at = requests.observed_at[requests.has_role(Role.TRAFFIC) | (requests.ok & ~unsent)]
        scraped_at = (scrape.observed_at for scrape in batch.scrapes if not scrape.error)
        newest_at = max(self._last_evidence_at, float(answered_at.max(initial=0)), *scraped_at)
        self._last_evidence_at = min(newest_at, time.time())  # after a clock jump, records run ahead of it

    def mark_judged(self) -> None:
        self._last_judged_at = time.time()

    async def keep_timing_the_loop(self) -> NoReturn:
        while True:
            due_at = time.monotonic() + _BEAT_S
            await asyncio.sleep(_BEAT_S)
            self._loop_lags_s.append(max(0.0, time.monotonic() - due_at))

    def families(self) -> Iterator[Metric]:
        yield family("alh_run_info", "What this run is.", list(self._info), [(list(self._info.values()), 1)])
        yield single("alh_start_timestamp_seconds", "When this process of alh started.", self._started_at)
        yield single(
            "alh_last_evidence_timestamp_seconds",
            "The time of the newest request or successful scrape.",
            self._last_evidence_at or None,
        )
        yield single(
            "alh_last_judged_timestamp_seconds",
            "When alh last judged what its sources gave, even if that was nothing.",
            self._last_judged_at,
        )
        yield single("alh_restarts_total", "Restarts, exits and cache resets of any engine.", self._restarts)
        yield single("alh_cpu_seconds_total", "CPU time that alh has used.", time.process_time())
        lag_s = max(self._loop_lags_s, default=0)
        yield single("alh_event_loop_lag_seconds", "alh's longest pause in the last minute.", lag_s)
        if pulse := self._pulse:
            yield single("alh_in_flight_requests", "Requests that await an answer.", pulse.in_flight)
            yield single("alh_unsent_requests_total", "Requests that were due but dropped.", self._unsent)
            yield single("alh_engine_memory_bytes", "Memory of a launched engine.", pulse.engine_memory_bytes)
        yield family(
            "alh_deliveries_total",
            "Attempts to send alerts that were delivered or failed, and messages that were dropped.",
            ["receiver", "result"],
            (([r.name, result], count) for r in self._receivers for result, count in r.results.items()),
        )
