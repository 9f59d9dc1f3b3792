"""A soak from start to verdict: launch or attach, fit the workload, run it, and write the reports."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import msgspec
import uvloop

from alh import __version__
from alh.analysis.detector import Detector
from alh.analysis.verdict import Verdict
from alh.analyze import keep_baseline, load_baseline, write_reports
from alh.errors import StartInterruptedError
from alh.fitting import Fit, fit_workload
from alh.interruption import interruptible, restoring_signals
from alh.launch.server import Server, open_server
from alh.outlets.session import Outlets
from alh.records import RunInfo
from alh.report.live import LiveDisplay
from alh.soak.options import SoakOptions
from alh.soak.recorder import Recorder
from alh.soak.schedule import Schedule
from alh.store.run import RunWriter, claim_folder
from alh.workload.spec import default_workload


@dataclass(frozen=True)
class SoakResult:
    verdict: Verdict
    info: RunInfo
    interrupted: bool


def soak(options: SoakOptions, display: LiveDisplay | None = None) -> SoakResult:
    """Ctrl-C or SIGTERM ends the run early, with a verdict on what it has seen."""
    display = display or LiveDisplay.silent()
    try:
        with restoring_signals(), claim_folder(options.out), display:
            result = uvloop.run(_run(options, display))
            report = write_reports(options.out, result.verdict)
            display.phase(f"the run is in {options.out}; its report is {report}")
    except asyncio.CancelledError:
        raise StartInterruptedError("interrupted before the engine was ready") from None
    finally:
        with suppress(OSError):
            options.out.rmdir()  # succeeds only if the run never began
    return result


async def _run(options: SoakOptions, display: LiveDisplay) -> SoakResult:
    target = options.target
    spec = options.spec(target.model)
    async with AsyncExitStack() as stack:
        with interruptible():
            outlets = Outlets(
                options.outlets, command="soak", run=options.out.resolve().name, notice=display.notice
            )
            await stack.enter_async_context(outlets)
            if target.launches:
                display.phase(f"starting the engine ({target.launches}); its log goes to {options.out}")
            server = await stack.enter_async_context(open_server(target, spec, options.out))
            return await _soak_server(options, server, display, outlets)


async def _soak_server(
    options: SoakOptions, server: Server, display: LiveDisplay, outlets: Outlets
) -> SoakResult:
    patches, notices = server.plugin.confirm() if server.plugin else ((), [])
    fit = await fit_workload(server, options.spec(server.model.id), options.seed)
    info = _describe(options, fit, patches)
    display.phase(f"{info.model} is ready at {info.url}; workload {info.workload_name}, seed {info.seed}")
    outlets.describe(model=info.model, workload=info.workload_name)
    baseline = None
    if options.baseline:
        baseline = load_baseline(options.baseline, info)
        keep_baseline(options.out, options.baseline)
    with RunWriter(options.out, info) as writer:
        recorder = Recorder(writer, Detector(fit.plan.spec.policy, baseline), display, outlets)
        schedule = Schedule(fit, recorder, display, options.duration_s)
        for notice in (*notices, *fit.notices, *fit.known_bugs(patches)):
            schedule.notice(notice)
        await schedule.run()
        return SoakResult(recorder.finish(), info, schedule.interrupted)


def _describe(options: SoakOptions, fit: Fit, patches: tuple[str, ...]) -> RunInfo:
    server = fit.server
    return RunInfo(
        alh_version=__version__,
        started_at=server.transport.clock.now(),
        duration_s=options.duration_s,
        seed=options.seed,
        workload_name=options.workload or default_workload(server.model.id),
        workload=msgspec.to_builtins(fit.plan.spec),
        prompts_digest=fit.plan.prompts_digest,
        workload_digest=fit.plan.workload_digest,
        url=server.transport.endpoint.url,
        model=server.model.id,
        server_version=fit.survey.version,
        engine_command=server.process.command.printable_argv if server.process else (),
        patches=patches,
        cache_config=fit.survey.metrics.cache_config,
    )
