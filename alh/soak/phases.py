"""A soak's phases on one start of the engine, from wherever the run has got to."""

import asyncio

from alh.durations import format_duration
from alh.load.client import Client
from alh.model.records import EventKind
from alh.probes.caches import Warming
from alh.probes.two_ways import TwoWays
from alh.report.live import Forecast
from alh.run.fitting import Fit
from alh.run.recorder import Recorder
from alh.run.tasks import first_to_end
from alh.soak import shard_barrier
from alh.soak.cache_check import check_caches, learn_warming
from alh.soak.cancellations import keep_cancelling
from alh.soak.expected_hits import ExpectedHits
from alh.soak.options import SoakOptions
from alh.soak.progress import SoakProgress
from alh.soak.scrapes import scrape
from alh.soak.sentinels import SoakSentinels
from alh.soak.traffic import Traffic, warm_up
from alh.soak.watchdog import DRAIN_S, Watchdog

_LAST_LOOK_S = 60.0
_STALL_MARGIN_S = 5.0


class Phases:
    def __init__(
        self, fit: Fit, options: SoakOptions, progress: SoakProgress, client: Client, sink: Recorder
    ) -> None:
        self._fit = fit
        self._server = fit.server
        self._plan = plan = fit.plan
        self._options = options
        self._progress = progress
        self._client = client
        self._sink = sink
        self._watchdog = Watchdog(client, fit.server.process, plan.spec.policy.stall_s)
        # Shards share a server, so one set of experiments on it is enough.
        self._experiments = options.shard.index == 0
        # Where the server does not say, the cache is taken to be just large enough for the workload.
        self._cache_tokens = fit.survey.cache_tokens or plan.prefix_tokens
        self._two_ways = TwoWays(fit, client)
        self.sentinels = SoakSentinels(
            client,
            plan,
            self._cache_tokens,
            sink.wants_twins,
            fit.survey.experiment_rank,
            progress=progress,
            shards=options.shard.count,
            knows_cache=bool(fit.survey.cache_tokens),
            two_ways=self._two_ways,
            wants_readings=sink.wants_readings,
        )

    async def run(self) -> None:
        await first_to_end(self._phases(), self._until_server_is_lost())

    async def _phases(self) -> None:
        await scrape(self._client, self._sink.add)
        is_new = not self._progress.traffic_began
        if is_new and self._experiments and not await check_caches(self._fit, self._sink):
            return
        warming = await learn_warming(self._fit, self._sink)
        await self._prepare(is_new)
        if not self._progress.traffic_ended:
            await self._send_traffic(warming)
        if self._experiments:
            await self._take_last_look()
        await scrape(self._client, self._sink.add)

    async def _prepare(self, is_new: bool) -> None:
        """A run that is taken up again keeps its first baseline."""
        is_warm = is_new and await self._shard_zero_warmed_up()
        if self._experiments:
            await self._ask_known_answers()
        if self._plan.spec.warmup.sends_per_type and not is_warm:
            forecast = self._begin(f"warming up the prompt types ({len(self._plan.type_names):,})")
            await warm_up(self._client, self._plan, forecast.advance)
        if is_new and self._experiments:
            await self.sentinels.take_baseline(self._begin("taking the sentinels' baseline").advance)
            for note in self.sentinels.baseline_notes():
                self._sink.note(note)
        # After the baseline, which whatever a cancellation breaks would otherwise be part of.
        if self._plan.spec.cancel_share:
            await self._two_ways.ask_after_cancelling()

    async def _ask_known_answers(self) -> None:
        self._sink.display.phase("asking for known answers")
        await self._two_ways.ask_cold_and_cached()
        await self._two_ways.ask_together()
        # A soak judges the server on the workload's kind of traffic. The `answers` probe always samples.
        if self._plan.spec.sampling.temperature:
            await self._two_ways.ask_together(beside_sampled=True)

    def _begin(self, phase: str) -> Forecast:
        self._sink.display.phase(phase)
        return Forecast(self._sink.display.phase, self._client.clock.now)

    async def _shard_zero_warmed_up(self) -> bool:
        if self._experiments or (folder := self._options.wait_for) is None:
            return False
        self._sink.display.phase(f"waiting for shard 0 to start its traffic in {folder}")
        if not (started := await shard_barrier.wait_for(folder)):
            waited = format_duration(shard_barrier.LONGEST_WAIT_S)
            self._sink.note(f"Shard {self._options.shard} started alone, after waiting {waited} for shard 0.")
        return started

    async def _send_traffic(self, warming: Warming) -> None:
        sink, options, progress, clock = self._sink, self._options, self._progress, self._client.clock
        # A cache of unknown size holds at least one context.
        cache_tokens = self._fit.survey.cache_tokens or self._server.model.max_model_len or self._cache_tokens
        expected = ExpectedHits(
            self._client, self._plan, cache_tokens, warming, self._fit.survey.experiment_rank
        )
        traffic = Traffic(self._client, self._plan, options.shard, progress, expected)
        if progress.frontier:
            sink.display.phase("going through the plan to where the traffic stopped")
        await traffic.skip_what_was_sent()
        if self._experiments and options.shard.count > 1:
            shard_barrier.release(options.out)
        sink.display.start_traffic(options.duration_s, progress.traffic_s)
        sink.event(EventKind.TRAFFIC_STARTED)
        starts_at = (now := clock.now()) - progress.traffic_s
        ends_at = starts_at + options.duration_s
        self._watchdog.traffic_ends_at = ends_at
        await first_to_end(
            traffic.send(starts_at, ends_at),
            self._keep_sending_sentinels(starts_at, ends_at),
            keep_cancelling(self._client, self._plan),
            self._until_drain_is_over(max(ends_at, now)),
        )
        self._watchdog.traffic_ends_at = min(ends_at, clock.now())
        sink.event(EventKind.TRAFFIC_ENDED)
        if traffic.ran_out:
            sink.note(
                f"The workload ran out of requests after {format_duration(progress.traffic_s)} of the "
                f"{format_duration(options.duration_s)} planned."
            )

    async def _keep_sending_sentinels(self, starts_at: float, ends_at: float) -> None:
        if self._experiments:
            await self.sentinels.send_rounds(starts_at, ends_at)
        await asyncio.Future()  # it is for the traffic to end the phase

    async def _until_drain_is_over(self, ends_at: float) -> None:
        await self._watchdog.until_drain_is_over(ends_at)
        self._note_unanswered(f"{format_duration(DRAIN_S)} after its time, the traffic")

    async def _take_last_look(self) -> None:
        self._sink.display.phase("taking a last look at the sentinels")
        self._watchdog.sends_known_prompts = True
        # Long enough for the watchdog to speak first, if the server answers none of them.
        limit_s = max(_LAST_LOOK_S, self._plan.spec.policy.stall_s) + _STALL_MARGIN_S
        try:
            await asyncio.wait_for(self.sentinels.close(), limit_s)
        except TimeoutError:
            self._sink.note(f"The last look at the sentinels was cut short after {format_duration(limit_s)}.")

    async def _until_server_is_lost(self) -> None:
        self._sink.add(event := await self._watchdog.until_server_is_lost())
        if event.kind is EventKind.HUNG:
            self._note_unanswered("The run")

    def _note_unanswered(self, what: str) -> None:
        waiting = self._client.in_flight
        self._sink.note(f"{what} ended with {waiting:,} requests unanswered; they are not counted.")
