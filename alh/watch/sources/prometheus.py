"""`--prometheus`: reads on from where it stopped, by Prometheus's own clock, and says when that gives nothing."""

import math
import os

import msgspec
from msgspec.structs import replace

from alh.durations import format_duration
from alh.errors import UsageError
from alh.run.recorder import Recorder
from alh.server.access import Access
from alh.server.endpoint import open_session
from alh.watch.sources.options import PrometheusOptions
from alh.watch.sources.prometheus_api import PrometheusApi, QueryError, TooLargeError, prometheus_root
from alh.watch.sources.prometheus_steps import Step, read_steps
from alh.watch.sources.source import Pace, Supply
from alh.watch.sources.targets import Targets

_READ_UNTIL = "prometheus read until"
_TIMELINE = "prometheus timeline"
_HISTORY_STEPS = 1000
_STEPS_PER_QUERY = 50  # Prometheus allows 11,000, but a fleet has thousands of series
# A sample bears the time when its scrape began. It is stored when that ends, or later by remote write.
_LONGEST_SETTLING_MS = 30_000
_JUMP_MS = 60_000
_LONGEST_SCRAPE_INTERVAL_S = 120.0


class _Timeline(msgspec.Struct):
    """Records bear Prometheus's time plus an offset, which keeps them in order when its clock goes back."""

    offset_ms: int = 0
    began_at: float = 0.0  # the watch, whose history may reach back past Prometheus's own
    heard_at: float = 0.0  # the last step with an engine in it
    leapt_to: float = 0.0  # its clock, over a time that never was

    @property
    def silent_since(self) -> float:
        return max(self.heard_at or self.began_at, self.leapt_to)


class PrometheusSource:
    def __init__(self, options: PrometheusOptions, access: Access, pace: Pace) -> None:
        self.subject = prometheus_root(options.url)
        self._options = options
        self._access = access
        self._tls = access.tls()
        self._pace = pace

    async def run(self, sink: Recorder) -> None:
        async with open_session(self._tls) as session:
            api = PrometheusApi(session, self.subject, os.environ, self._access)
            await self._pace.poll(PrometheusReader(self._options, api, sink, self._pace).read, sink)


class PrometheusReader:
    def __init__(
        self, options: PrometheusOptions, api: PrometheusApi, recorder: Recorder, pace: Pace
    ) -> None:
        self._options = options
        self._api = api
        self._recorder = recorder
        self._clock = pace.clock
        self._stall_s = pace.stall_s
        self._supply = Supply(recorder)
        self._targets = Targets(options, recorder)
        self._interval_ms = self._step_ms = round(pace.interval_s * 1000)
        self._steps_per_query = _STEPS_PER_QUERY
        self._until_ms = recorder.state.recall(_READ_UNTIL, int)
        self._timeline = recorder.state.recall(_TIMELINE, _Timeline) or _Timeline()
        self._goal_ms = 0
        self._lead_ms = math.inf  # of its clock over ours
        self._failed_scrape_at = -math.inf
        self._failing_since: float | None = None
        self._is_new = True  # no query has yet shown an engine, or failed

    async def read(self) -> bool:
        """Takes the next steps, and returns whether more are waiting. An outage is made up for afterwards."""
        began_at = self._clock.now()
        try:
            has_more = await self._read_steps()
        except QueryError as error:
            if isinstance(error, TooLargeError) and self._steps_per_query > 1:
                self._steps_per_query //= 2
                return True
            message = f"{self._api.url} could not be queried ({error})"
            if error.is_lasting and self._is_new:
                raise UsageError(message) from None
            self._is_new, self._failing_since = False, self._failing_since or began_at
            self._fail(message, self._clock.now() - self._failing_since)
            return False
        self._failing_since = None
        if not has_more:
            self._recorder.go_live()
        return has_more

    def _fail(self, message: str, lasted_s: float) -> None:
        # What is read afterwards must not be older than the event.
        unread_s = self._options.since_s + (_LONGEST_SETTLING_MS + self._interval_ms) / 1000
        at = self._recorder.newest_at or (
            self._stored_at(self._until_ms) if self._until_ms else self._clock.now() - unread_s
        )
        if lasted_s < max(self._stall_s, 2 * self._interval_ms / 1000):
            self._supply.quiet(f"{message}.", at)
        else:
            advice = "check that it is up, and its address and credentials"
            self._supply.dry(f"{message} for {format_duration(lasted_s)}; {advice}.", at)
            self._recorder.go_live()  # or a Prometheus that is down from the start would page no one

    async def _read_steps(self) -> bool:
        if self._until_ms is None or self._until_ms + self._step_ms > self._goal_ms:
            self._until_ms = await self._aim()
        unread_ms = range(self._until_ms + self._step_ms, self._goal_ms + 1, self._step_ms)
        if not unread_ms:
            return False
        steps = await read_steps(self._api, self._options, self._targets, unread_ms[: self._steps_per_query])
        for moment_ms, step in steps.items():
            self._take(step, self._stored_at(moment_ms))
            self._until_ms = moment_ms
            self._recorder.state.remember(_READ_UNTIL, moment_ms)
            self._recorder.state.remember(_TIMELINE, self._timeline)
            if step.scrapes:
                await self._recorder.flush()
        return self._until_ms + self._interval_ms <= self._goal_ms

    def _take(self, step: Step, at: float) -> None:
        timeline, step_s = self._timeline, self._step_ms / 1000
        failures = self._targets.step(at, step_s, step.engines, step.ups)
        for scrape in (*step.scrapes, *failures):
            self._recorder.add(replace(scrape, observed_at=at))
        self._failed_scrape_at = at if failures else self._failed_scrape_at
        self._is_new &= not step.scrapes
        # Where the engines are down, that is the alert.
        if step.has_engines or failures:
            timeline.heard_at = at
            self._supply.back("Prometheus has the fleet's metrics again.", at)
        elif at - self._failed_scrape_at > _LONGEST_SCRAPE_INTERVAL_S:
            silent_s = at - timeline.silent_since
            advice = "check its targets and --match"
            if silent_s >= max(self._stall_s, 2 * step_s):
                lasted = format_duration(silent_s)
                self._supply.dry(f"Prometheus has had no metrics of an engine for {lasted}; {advice}.", at)
            elif silent_s > 0:
                self._supply.quiet(f"Prometheus has no recent metrics of an engine; {advice}.", at)

    def _stored_at(self, moment_ms: int) -> float:
        return (moment_ms + self._timeline.offset_ms) / 1000

    async def _aim(self) -> int:
        """Sets the moment to read up to, and a step that gets there soon. Returns the moment to go on from."""
        interval_ms, timeline = self._interval_ms, self._timeline
        # By its own clock: ours may be ahead, where nothing is ever stored yet.
        now_ms = await self._api.now_ms()
        self._goal_ms = now_ms - min(_LONGEST_SETTLING_MS, 2 * interval_ms)
        if self._until_ms is None:
            self._recorder.begin_history()  # it is live already if Prometheus was down for long
        from_ms = self._until_ms or self._goal_ms - round(self._options.since_s * 1000) - interval_ms
        if (back_ms := from_ms - self._goal_ms) > _JUMP_MS:
            self._recorder.note(f"Prometheus's clock went back by {format_duration(back_ms / 1000)}.")
            timeline.offset_ms += back_ms + interval_ms
            from_ms = self._goal_ms - interval_ms
        timeline.offset_ms = max(timeline.offset_ms, round((self._recorder.newest_at or 0) * 1000) - from_ms)

        lead_ms = now_ms - self._clock.now() * 1000
        if lead_ms - self._lead_ms > _JUMP_MS:
            timeline.leapt_to = self._stored_at(now_ms)
        self._lead_ms = lead_ms
        timeline.began_at = timeline.began_at or self._stored_at(self._goal_ms - interval_ms)
        self._step_ms = interval_ms * max(
            1, math.ceil((self._goal_ms - from_ms) / _HISTORY_STEPS / interval_ms)
        )
        return from_ms
