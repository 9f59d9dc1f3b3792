"""A soak's phases on one start of the engine, from wherever the run has got to."""

import asyncio
from typing import NoReturn

from alh.durations import format_duration
from alh.load.forecast import Forecast
from alh.model.records import EventKind
from alh.probes.caches import Warming
from alh.run.fitting import Fit
from alh.run.race import first_to_end
from alh.sentinels.soak import SoakSentinels
from alh.soak import shard_barrier
from alh.soak.cache_check import check_caches, learn_warming
from alh.soak.expected_hits import ExpectedHits
from alh.soak.logbook import Logbook
from alh.soak.monitor import keep_pulsing, keep_scraping, scrape
from alh.soak.options import SoakOptions
from alh.soak.traffic import Traffic, warm_up
from alh.soak.watchdog import DRAIN_S, Watchdog

_FLUSH_S = 0.5  # what `kill -9` can lose
_LAST_LOOK_S = 60.0
_STALL_MARGIN_S = 5.0


class Phases:
    def __init__(self, fit: Fit, options: SoakOptions, log: Logbook) -> None:
        self._fit = fit
        self._server = fit.server
        self._plan = plan = fit.plan
        self._options = options
        self._log = log
        self._client = client = fit.client(log.add)
        self._watchdog = Watchdog(client, fit.server.process, plan.spec.policy.stall_s)
        # Shards share a server, so one set of experiments on it is enough.
        self._experiments = options.shard.index == 0
        # Where the server does not say, the cache is taken to be just large enough for the workload.
        self._cache_tokens = fit.survey.cache_tokens or plan.prefix_tokens
        self._sentinels = SoakSentinels(
            client,
            plan,
            self._cache_tokens,
            log.recorder.wants_twins,
            fit.survey.experiment_rank,
            progress=log.progress,
            shards=options.shard.count,
        )

    async def run(self) -> None:
        """Cancelling it keeps the records so far. Requests in flight get none, so they are still to be sent."""
        process, plugin, sink = self._server.process, self._server.plugin, self._log.add
        try:
            await first_to_end(
                self._phases(),
                self._until_server_is_lost(),
                self._keep_reporting(),
                keep_scraping(self._client, sink),
                keep_pulsing(self._client, sink, process.memory_bytes if process else None),
            )
        finally:
            self._collect_audit()
            for note in (
                self._estimate_note(),
                *(replica.hang_up_note() for replica in self._server.replicas),
                self._sentinels.cost_note(),
                plugin and plugin.audit_summary(),
            ):
                if note:
                    self._log.event(EventKind.NOTICE, note)

    async def _phases(self) -> None:
        await scrape(self._client, self._log.add)
        is_new = not self._log.progress.traffic_began
        if is_new and self._experiments and not await check_caches(self._fit, self._log):
            return
        warming = await learn_warming(self._fit, self._log)
        await self._prepare(is_new)
        if not self._log.progress.traffic_ended:
            await self._send_traffic(warming)
        if self._experiments:
            await self._take_last_look()
        await scrape(self._client, self._log.add)

    async def _prepare(self, is_new: bool) -> None:
        """A run that is taken up again keeps its first baseline."""
        is_warm = is_new and await self._shard_zero_warmed_up()
        if self._plan.spec.warmup.sends_per_type and not is_warm:
            forecast = self._begin(f"warming up the prompt types ({len(self._plan.type_names):,})")
            await warm_up(self._client, self._plan, forecast.advance)
        if is_new and self._experiments:
            await self._sentinels.take_baseline(self._begin("taking the sentinels' baseline").advance)
            for note in self._sentinels.baseline_notes():
                self._log.notice(note)

    def _begin(self, phase: str) -> Forecast:
        self._log.display.phase(phase)
        return Forecast(self._log.display.phase, self._log.clock.now)

    async def _shard_zero_warmed_up(self) -> bool:
        if self._experiments or (folder := self._options.wait_for) is None:
            return False
        self._log.display.phase(f"waiting for shard 0 to start its traffic in {folder}")
        if not (started := await shard_barrier.wait_for(folder)):
            waited = format_duration(shard_barrier.LONGEST_WAIT_S)
            self._log.notice(
                f"Shard {self._options.shard} started alone, after waiting {waited} for shard 0."
            )
        return started

    async def _send_traffic(self, warming: Warming) -> None:
        log, options = self._log, self._options
        # A cache of unknown size holds at least one context.
        cache_tokens = self._fit.survey.cache_tokens or self._server.model.max_model_len or self._cache_tokens
        expected = ExpectedHits(self._client, self._plan, cache_tokens, warming)
        traffic = Traffic(self._client, self._plan, options.shard, log.progress, expected)
        if log.progress.frontier:
            log.display.phase("going through the plan to where the traffic stopped")
        await traffic.skip_what_was_sent()
        if self._experiments and options.shard.count > 1:
            shard_barrier.release(options.out)
        log.display.start_traffic(options.duration_s, log.progress.traffic_s)
        log.event(EventKind.TRAFFIC_STARTED)
        starts_at = (now := log.clock.now()) - log.progress.traffic_s
        ends_at = starts_at + options.duration_s
        self._watchdog.traffic_ends_at = ends_at
        await first_to_end(
            traffic.send(starts_at, ends_at),
            self._keep_sweeping(starts_at, ends_at),
            self._until_drain_is_over(max(ends_at, now)),
        )
        self._watchdog.traffic_ends_at = min(ends_at, log.clock.now())
        log.event(EventKind.TRAFFIC_ENDED)
        if traffic.ran_out:
            log.notice(
                f"The workload ran out of requests after {format_duration(log.progress.traffic_s)} of the "
                f"{format_duration(options.duration_s)} planned."
            )

    async def _keep_sweeping(self, starts_at: float, ends_at: float) -> None:
        if self._experiments:
            await self._sentinels.sweep_until(starts_at, ends_at)
        await asyncio.Future()  # it is for the traffic to end the phase

    async def _until_drain_is_over(self, ends_at: float) -> None:
        await self._watchdog.until_drain_is_over(ends_at)
        self._note_unanswered(f"{format_duration(DRAIN_S)} after its time, the traffic")

    async def _take_last_look(self) -> None:
        self._log.display.phase("taking a last look at the sentinels")
        self._watchdog.sends_known_prompts = True
        # Long enough for the watchdog to speak first, if the server answers none of them.
        limit_s = max(_LAST_LOOK_S, self._plan.spec.policy.stall_s) + _STALL_MARGIN_S
        try:
            await asyncio.wait_for(self._sentinels.close(), limit_s)
        except TimeoutError:
            self._log.notice(
                f"The last look at the sentinels was cut short after {format_duration(limit_s)}."
            )

    async def _until_server_is_lost(self) -> None:
        self._log.add(event := await self._watchdog.until_server_is_lost())
        if event.kind is EventKind.HUNG:
            self._note_unanswered("The run")

    def _note_unanswered(self, what: str) -> None:
        waiting = self._client.in_flight
        self._log.notice(f"{what} ended with {waiting:,} requests unanswered; they are not counted.")

    async def _keep_reporting(self) -> NoReturn:
        while True:
            await asyncio.sleep(_FLUSH_S)
            self._collect_audit()
            self._log.recorder.report()

    def _collect_audit(self) -> None:
        if plugin := self._server.plugin:
            for event in plugin.new_events(self._log.clock.now()):
                self._log.add(event)

    def _estimate_note(self) -> str | None:
        if (estimator := self._client.estimator) and not (estimator.confirmed or estimator.unusable):
            return (
                "The server's counters could not confirm the steps that were counted from stream chunks: "
                "they were missing, held other clients' traffic, or covered too few requests."
            )
        return None
