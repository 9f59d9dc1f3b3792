"""A watch from start to verdict: take up the folder, follow the source until told to stop, write the reports."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

import aiohttp
import msgspec
import uvloop

from alh import __version__
from alh.errors import StartInterruptedError, UsageError
from alh.model.policy import Policy
from alh.model.records import WATCHED, RunInfo
from alh.model.verdict import Verdict
from alh.report.files import write_reports
from alh.report.live import LiveDisplay
from alh.run.analyze import load_policy
from alh.run.interruption import interruptible, restoring_signals
from alh.run.outlets import Outlets
from alh.run.race import first_to_end
from alh.run.recorder import Recorder
from alh.server.clock import Clock
from alh.server.endpoint import open_session
from alh.store.run import claim_folder
from alh.store.watch_store import WatchStore, earlier_run
from alh.watch.fleet_sentinels import FleetSentinels
from alh.watch.options import WatchOptions
from alh.watch.sources.prometheus import PrometheusSource
from alh.watch.sources.prometheus_api import PrometheusApi, prometheus_root
from alh.watch.sources.replicas import Scraper, parse_replicas
from alh.workload.spec import Spec, load_spec


def watch(options: WatchOptions, display: LiveDisplay | None = None) -> Verdict:
    """Ctrl-C or SIGTERM ends it with a verdict. Open alerts stay open, for the next watch of the same folder."""
    display = display or LiveDisplay.silent()
    job = Watch(options, display)
    try:
        with restoring_signals(), claim_folder(options.out, resume=True), display:
            verdict = uvloop.run(job.run())
            display.phase(
                f"the watch is in {options.out}; its report is {write_reports(options.out, verdict)}"
            )
    except asyncio.CancelledError:
        raise StartInterruptedError("interrupted before the watch was ready") from None
    return verdict


class Watch:
    """Making one checks everything that can be checked without a server."""

    def __init__(self, options: WatchOptions, display: LiveDisplay) -> None:
        self._options = options
        self._display = display
        self._clock = Clock()
        self._replicas = parse_replicas(options.urls, options.access)
        self._tls = options.access.tls()
        self._spec = _sentinel_spec(options)
        policy = (
            load_policy(options.policy) if options.policy else self._spec.policy if self._spec else Policy()
        )
        self._policy = msgspec.structs.replace(policy, resolve_alerts=True)
        count = len(self._replicas)
        self._subject = self._replicas[0].name if count == 1 else f"{count} replicas"
        if options.prometheus:
            self._subject = prometheus_root(options.prometheus.url)
        if options.log:
            from alh.watch.sources.log import check_log  # the other sources do without Arrow

            check_log(options.log)
            self._subject = str(options.log)

    async def run(self) -> Verdict:
        options, display, info = self._options, self._display, self._describe()
        outlets = Outlets(
            options.outlets, command="watch", run=options.out.resolve().name, notice=display.notice
        )
        with ExitStack() as folder:  # outlasts the outlets, to record what they delivered as they closed
            async with outlets, open_session(self._tls) as session:
                outlets.describe(model=info.model, workload=info.workload_name)
                store = folder.enter_context(WatchStore(options.out, info))
                recorder = folder.enter_context(Recorder(store, outlets, display))
                with interruptible():
                    await recorder.replay()
                    display.phase(f"watching {self._subject}, in {options.out}")
                    with suppress(asyncio.CancelledError):
                        await self._follow(session, recorder)
                return recorder.verdict()

    def _describe(self) -> RunInfo:
        options, started_at = self._options, self._clock.now()
        if earlier := earlier_run(options.out):
            if (source := earlier.workload.get(WATCHED)) != options.source:
                held = f"a watch of {source}" if source else "a soak"
                raise UsageError(f"{options.out} holds {held}; choose another --out")
            started_at = earlier.started_at
            self._display.phase(f"going on from the records in {options.out}")
        sentinels = options.sentinels
        return RunInfo(
            alh_version=__version__,
            started_at=started_at,
            duration_s=options.duration_s or 0.0,
            seed=sentinels.seed if sentinels else 0,
            workload_name=sentinels.workload if sentinels else "",
            workload={WATCHED: options.source, "policy": msgspec.to_builtins(self._policy)},
            prompts_digest="",
            workload_digest="",
            url=self._subject,
            model=(sentinels and sentinels.model) or "",
        )

    async def _follow(self, session: aiohttp.ClientSession, recorder: Recorder) -> None:
        options, clock, stall_s = self._options, self._clock, self._policy.stall_s
        if options.log:
            from alh.watch.sources.log import LogSource

            log = LogSource(options.log, recorder, clock, stall_s)
            await self._poll(log.read, recorder)
            log.finish()
        elif options.prometheus:
            api = PrometheusApi(session, self._subject, os.environ, options.access)
            source = PrometheusSource(options.prometheus, api, recorder, clock, options.interval_s, stall_s)
            await self._poll(source.read, recorder)
        else:
            # Budgets and cooldowns go by this clock too, so they last no longer when the host's is put back.
            clock.continue_after(recorder.newest_at or 0.0)
            recorder.clock = clock
            scraper = Scraper(
                session, clock, recorder, options.interval_s, needs_metrics=not options.sentinels
            )
            work = [scraper.run(self._replicas)]
            if options.sentinels and self._spec:
                patrol = FleetSentinels(
                    options.sentinels, self._spec, session, clock, recorder, options.interval_s
                )
                work.append(patrol.run(self._replicas, scraper.unread))
            await first_to_end(*work, *([asyncio.sleep(options.duration_s)] if options.duration_s else []))

    async def _poll(self, read: Callable[[], Awaitable[bool]], recorder: Recorder) -> None:
        """However short the duration, all that is waiting at its start and at its end is read."""
        clock = self._clock
        ends_at = clock.now() + (self._options.duration_s or math.inf)
        while True:
            began_at = clock.now()
            while await read():
                await recorder.flush()
            await recorder.flush()
            if began_at >= ends_at:
                return
            await clock.sleep_until(min(began_at + self._options.interval_s, ends_at))


def _sentinel_spec(options: WatchOptions) -> Spec | None:
    spec = load_spec(options.sentinels.workload) if options.sentinels else None
    if spec and not spec.sentinels.hot_prompts:
        raise UsageError("the workload has no sentinels to send: its `sentinels.hot_prompts` is 0")
    return spec
