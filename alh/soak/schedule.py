"""A soak's phases in order, and everything that can end them early."""

import asyncio
import math
from collections.abc import Coroutine
from typing import Any, NoReturn

from alh.analysis.verdict import Signal
from alh.fitting import Fit
from alh.load.monitor import PULSE_S, keep_pulsing, keep_scraping, scrape
from alh.load.sentinels import Sentinels
from alh.load.traffic import send_traffic, warm_up
from alh.probes.lab import Lab
from alh.probes.prefix_hits import PrefixHits
from alh.probes.result import CannotCheckError
from alh.records import Event, EventKind
from alh.report.live import LiveDisplay
from alh.soak.recorder import Recorder

_FLUSH_S = 0.5  # what `kill -9` can lose
_WATCH_S = 0.2
_LONGEST_OVERRUN_S = 300.0


async def first_to_end(*work: Coroutine[Any, Any, object]) -> None:
    """Runs all until one returns or raises, then cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        if failure := task.exception():
            # A full disk is the same plain error, whichever task met it.
            while isinstance(failure, BaseExceptionGroup):
                failure = failure.exceptions[0]
            raise failure


class Schedule:
    def __init__(self, fit: Fit, recorder: Recorder, display: LiveDisplay, duration_s: float) -> None:
        self._server = fit.server
        self._plan = fit.plan
        self._recorder = recorder
        self._display = display
        self._duration_s = duration_s
        self._client = fit.client(recorder.add)
        self._lab = Lab(fit, self._client)
        self._clock = self._client.clock
        # Where the server does not say, the cache is taken to be just large enough for the workload.
        cache_tokens = fit.survey.cache_tokens or fit.plan.prefix_tokens
        self._sentinels = Sentinels(
            self._client, fit.plan, cache_tokens, recorder.wants_twins, fit.survey.experiment_rank
        )
        self._ends_at: float | None = None
        self.interrupted = False

    def notice(self, message: str) -> None:
        self._event(EventKind.NOTICE, message)
        self._display.notice(message)

    async def run(self) -> None:
        """Cancelling it is an interruption: the records so far are kept, and can be judged."""
        process, sink = self._server.process, self._recorder.add
        try:
            await first_to_end(
                self._phases(),
                self._until_server_is_lost(),
                self._keep_reporting(),
                keep_scraping(self._client, sink),
                keep_pulsing(self._client, sink, process.memory_bytes if process else None),
            )
        except asyncio.CancelledError:
            self.interrupted = True
            self._event(EventKind.INTERRUPTED, "The run was interrupted.")
        self._collect_audit()
        plugin = self._server.plugin
        for note in (self._estimate_note(), self._sentinels.cost_note(), plugin and plugin.audit_summary()):
            if note:
                self._event(EventKind.NOTICE, note)

    async def _phases(self) -> None:
        await scrape(self._client, self._recorder.add)
        if not await self._cache_hits():
            return
        self._display.phase(f"warming up {len(self._plan.type_names)} prompt types")
        await warm_up(self._client, self._plan)
        self._display.phase("taking the sentinels' baseline")
        await self._sentinels.take_baseline()
        if note := self._sentinels.no_twins_note():
            self.notice(note)

        starts_at = self._clock.now()
        self._ends_at = ends_at = starts_at + self._duration_s
        self._event(EventKind.TRAFFIC_STARTED)
        self._display.start_traffic(self._duration_s)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(send_traffic(self._client, self._plan, starts_at, ends_at))
            tasks.create_task(self._sentinels.sweep_until(starts_at, ends_at))
        self._event(EventKind.TRAFFIC_ENDED)

        self._display.phase("taking a last look at the sentinels")
        await self._sentinels.close()
        await scrape(self._client, self._recorder.add)

    async def _cache_hits(self) -> bool:
        """Whether to go on. A cache that never hits should fail in seconds, not after twelve hours."""
        if not self._lab.fit.survey.caching:
            return True
        try:
            result = await PrefixHits(self._lab).run()
        except CannotCheckError as reason:
            self.notice(f"The prefix-hits check could not be made: {reason}.")
            return True
        for note in result.notes:
            self.notice(note)
        if result.findings:
            self._event(EventKind.PREFIX_HITS_FAILED, f"The prefix cache misses: {result.message}.")
        return not result.findings or Signal.CACHE_HIT_RATE in self._plan.spec.policy.warn_only

    async def _until_server_is_lost(self) -> None:
        """A hung server gets the whole of the traffic's time to recover, and no more than a stall besides."""
        transport, process = self._client.transport, self._server.process
        stall_s = self._plan.spec.policy.stall_s + 2 * PULSE_S  # by then a pulse has shown the stall
        while True:
            await asyncio.sleep(_WATCH_S)
            if process and (status := process.exit_status) is not None:
                message = f"The engine exited with status {status}; its log is {process.log_path}."
                return self._event(EventKind.ENGINE_EXITED, message)
            overrun_s = self._clock.now() - (self._ends_at or math.inf)
            in_traffic = self._ends_at is not None and overrun_s < 0
            if (transport.silent_s > stall_s and not in_traffic) or overrun_s > stall_s + _LONGEST_OVERRUN_S:
                message = (
                    f"The run ended with {transport.in_flight:,} requests unanswered; they are not counted."
                )
                return self._event(EventKind.NOTICE, message)

    async def _keep_reporting(self) -> NoReturn:
        while True:
            await asyncio.sleep(_FLUSH_S)
            self._collect_audit()
            self._recorder.report()

    def _collect_audit(self) -> None:
        if plugin := self._server.plugin:
            for event in plugin.new_events(self._clock.now()):
                self._recorder.add(event)

    def _estimate_note(self) -> str | None:
        if (estimator := self._client.estimator) and not (estimator.confirmed or estimator.unusable):
            return (
                "The server's counters could not confirm the steps that were counted from stream chunks: "
                "they were missing, held other clients' traffic, or covered too few requests."
            )
        return None

    def _event(self, kind: EventKind, message: str = "") -> None:
        self._recorder.add(Event(observed_at=self._clock.now(), kind=kind, message=message))
