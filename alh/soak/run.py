"""A soak from start to verdict: launch or attach, fit the workload, run it, and write the reports."""

import asyncio
from collections.abc import Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass

import uvloop

from alh import __version__
from alh.analysis.baseline import Baseline
from alh.durations import format_duration
from alh.errors import NotReadyError, StartInterruptedError, UsageError
from alh.launch.server import open_server
from alh.model.records import EventKind, RunInfo
from alh.model.verdict import Verdict
from alh.report.files import write_reports
from alh.report.live import LiveDisplay
from alh.run.analyze import load_baseline
from alh.run.fitting import Fit, fit_workload
from alh.run.inputs import keep_baseline, kept_baseline
from alh.run.outlets import Outlets
from alh.run.recorder import Recorder
from alh.run.tasks import interruptible, restoring_signals
from alh.server.clock import Clock
from alh.soak import resumption, shard_barrier
from alh.soak.options import SoakOptions
from alh.soak.progress import SoakProgress
from alh.soak.sources import EngineSource
from alh.soak.traffic import check_divisible
from alh.store.run import RunWriter, StoredRun, claim_folder, has_begun
from alh.workload.spec import default_workload


@dataclass(frozen=True)
class SoakResult:
    verdict: Verdict
    info: RunInfo
    interrupted: bool


def soak(options: SoakOptions, display: LiveDisplay | None = None) -> SoakResult:
    """Ctrl-C or SIGTERM ends the run early, with a verdict on what it has seen."""
    options.check_target()
    if options.baseline and not options.baseline.is_fifo():  # a pipe can be read only once
        load_baseline(options.baseline, None)  # for its errors, since an engine can take minutes to start
    is_unfinished = has_begun(options.out) and (options.out / resumption.FILE_NAME).exists()
    with claim_folder(options.out, resume=is_unfinished):
        if is_unfinished:
            raise UsageError(f"{options.out} holds an unfinished run; --resume it, or choose another --out")
        return _Soak(options, display or LiveDisplay.silent(), None, []).finish()


def resume(
    given: SoakOptions, chosen: Collection[str] = (), display: LiveDisplay | None = None
) -> SoakResult:
    """Finishes the run in `given.out`. `chosen` names the fields of `given` that are no mere defaults."""
    resumption.check_resumable(given.out)
    with claim_folder(given.out, resume=True), resumption.restored(given, chosen) as (options, notices):
        return _Soak(options, display or LiveDisplay.silent(), StoredRun(options.out), notices).finish()


class _Soak:
    def __init__(
        self, options: SoakOptions, display: LiveDisplay, earlier: StoredRun | None, notices: list[str]
    ) -> None:
        self._options = options
        self._display = display
        self._earlier = earlier
        self._notices = notices  # until there is a store to take them
        self._engine = AsyncExitStack()
        self._progress = SoakProgress()

    def finish(self) -> SoakResult:
        folder = self._options.out
        try:
            with restoring_signals(), self._display:
                result = uvloop.run(self._run())
                report = write_reports(folder, result.verdict)
                self._display.phase(f"the run is in {folder}; its report is {report}")
        except asyncio.CancelledError:
            raise StartInterruptedError("interrupted before the engine was ready") from None
        if result.interrupted:
            self._display.phase(f"`alh soak --resume {folder}` finishes it")
        else:
            resumption.discard(folder)
        return result

    async def _run(self) -> SoakResult:
        options = self._options
        name, notice = options.out.resolve().name, self._display.notice
        before = self._earlier.info if self._earlier else None
        async with AsyncExitStack() as stack:
            with interruptible():
                outlets = Outlets(options.outlets, command="soak", run=name, notice=notice)
                await stack.enter_async_context(outlets)
                await stack.enter_async_context(self._engine)
                return await self._record(*await self._start_server(before), outlets)

    async def _start_server(self, before: RunInfo | None) -> tuple[Fit, RunInfo]:
        """`before` describes the run that this start is to go on with, and is then what it returns."""
        options, target = self._options, self._options.target
        spec = options.spec(target.model)
        opening = open_server(target, spec, options.out, self._display.phase)
        server = await self._engine.enter_async_context(opening)
        patches, notices = server.plugin.confirm() if server.plugin else ((), [])
        spec = options.spec(before.model if before else server.model.id)
        fit = await fit_workload(
            server, resumption.as_first_fitted(spec, before) if before else spec, options.seed
        )
        check_divisible(fit.plan.spec, options.shard)
        info = describe(options, fit, patches)
        self._display.phase(
            f"{info.model} is ready at {info.url}; workload {info.workload_name}, seed {info.seed}"
        )
        self._notices += [*notices, *fit.front_notices, *fit.notices, *fit.known_bugs(patches)]
        if before:
            self._notices += resumption.check_same_plan(before, info, target)
        return fit, before or info

    async def _record(self, fit: Fit, info: RunInfo, outlets: Outlets) -> SoakResult:
        options, progress = self._options, self._progress
        outlets.describe(model=info.model, workload=info.workload_name)
        baseline = self._baseline(info)
        if not self._earlier:
            resumption.save(options, info.model)
            if options.shard.count > 1:
                self._notices.append(
                    "A shard's own verdict covers its slice alone; `alh analyze` merges the shards' folders."
                )
        with (
            RunWriter(options.out, info) as store,
            Recorder(store, outlets, self._display, baseline, progress) as sink,
        ):
            sink.clock = fit.server.transport.clock
            if self._earlier:
                await self._go_on(info, sink.clock, sink)
            else:
                sink.go_live()
            try:
                if not progress.finished:  # it is, after a kill while the reports were being written
                    await self._soak_until_done(fit, info, sink)
            except asyncio.CancelledError:
                sink.event(EventKind.INTERRUPTED, "The run was interrupted.")
            except UsageError as error:  # such as a bad row, hours into a trace
                if not progress.traffic_began:
                    raise
                await sink.flush()
                raise UsageError(f"{error}. `alh analyze {options.out}` judges the run so far") from None
            outlets.finish(verdict := sink.verdict())
        return SoakResult(verdict, info, interrupted=not progress.finished)

    def _baseline(self, info: RunInfo) -> Baseline | None:
        options = self._options
        path = kept_baseline(options.out) if self._earlier else options.baseline
        baseline = load_baseline(path, info) if path else None
        if path and not self._earlier:
            keep_baseline(options.out, path)
        return baseline

    async def _go_on(self, info: RunInfo, clock: Clock, sink: Recorder) -> None:
        self._display.phase("reading the records so far")
        await sink.replay()
        clock.continue_after(stopped_at := sink.newest_at or info.started_at)
        sink.go_live()
        if not self._progress.finished:
            gap, done = format_duration(clock.now() - stopped_at), format_duration(self._progress.traffic_s)
            message = f"The run was resumed after a gap of {gap}, with {done} of its traffic done."
            sink.note(message, kind=EventKind.RESUMED)
            if self._options.target.launches:
                sink.event(EventKind.ENGINE_RESTARTED)

    async def _soak_until_done(self, first: Fit, info: RunInfo, sink: Recorder) -> None:
        options, progress = self._options, self._progress
        fit: Fit | None = first
        while fit:
            while self._notices:
                sink.note(self._notices.pop(0))
            crashes = progress.crashes
            await EngineSource(fit, options, progress).run(sink)
            fit = await self._restart(fit, info, sink) if progress.crashes > crashes else None
        if options.shard.index == 0 and options.shard.count > 1:
            shard_barrier.release(options.out)  # also after a failure before the traffic
        sink.event(EventKind.FINISHED)

    async def _restart(self, crashed: Fit, info: RunInfo, sink: Recorder) -> Fit | None:
        crashes, most = self._progress.crashes, self._options.max_restarts
        if self._progress.traffic_ended or crashes > most:
            if crashes > most > 0:
                sink.note(f"The engine exited {crashes} times, more than --max-restarts, so the run ended.")
            return None
        sink.note(f"The engine exited, so alh launches it again: restart {crashes} of at most {most}.")
        await sink.flush()
        await self._engine.aclose()
        try:
            fit, _ = await self._start_server(info)
        except (NotReadyError, UsageError) as error:
            sink.note(f"The engine could not be restarted: {str(error).splitlines()[0]}")
            return None
        sink.clock = fit.server.transport.clock
        sink.clock.continue_after(crashed.server.transport.clock.now())
        sink.event(EventKind.ENGINE_RESTARTED)
        return fit


def describe(options: SoakOptions, fit: Fit, patches: tuple[str, ...]) -> RunInfo:
    server = fit.server
    return RunInfo(
        alh_version=__version__,
        started_at=server.transport.clock.now(),
        duration_s=options.duration_s,
        seed=options.seed,
        workload_name=options.workload or default_workload(server.model.id),
        workload=fit.plan.spec.storable(),
        prompts_digest=fit.plan.prompts_digest,
        workload_digest=fit.plan.workload_digest,
        url=", ".join(replica.endpoint.url for replica in server.replicas),
        model=server.model.id,
        server_version=fit.survey.version,
        engine_command=server.process.command.printable_argv if server.process else (),
        patches=patches,
        cache_config=fit.survey.metrics.cache_config,
        shard=options.shard,
    )
