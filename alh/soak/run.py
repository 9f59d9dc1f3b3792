"""A soak from start to verdict: launch or attach, fit the workload, run it, and write the reports."""

import asyncio
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import uvloop

from alh import __version__
from alh.analysis.detector import Detector
from alh.analysis.verdict import Verdict
from alh.analyze import keep_baseline, load_baseline, write_reports
from alh.errors import StartInterruptedError
from alh.fitting import Fit, fit_workload
from alh.launch.server import open_server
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
        with claim_folder(options.out), display:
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
    _cancel_on_signals()
    target = options.target
    spec = options.spec(target.model)
    if target.launches:
        display.phase(f"starting the engine ({target.launches}); its log goes to {options.out}")
    async with open_server(target, spec, options.out) as server:
        patches, notices = server.plugin.confirm() if server.plugin else ((), [])
        fit = await fit_workload(server, options.spec(server.model.id), options.seed)
        info = _describe(options, fit, patches)
        display.phase(f"{info.model} is ready at {info.url}; workload {info.workload_name}, seed {info.seed}")
        notices += fit.notices + fit.known_bugs(patches)
        baseline = load_baseline(options.baseline, info) if options.baseline else None
        if options.baseline:
            keep_baseline(options.out, options.baseline)
        with RunWriter(options.out, info) as writer:
            recorder = Recorder(writer, Detector(fit.plan.spec.policy, baseline), display.alert)
            schedule = Schedule(fit, recorder, display, options.duration_s)
            for notice in notices:
                schedule.notice(notice)
            await schedule.run()
            return SoakResult(recorder.verdict(), info, schedule.interrupted)


def _cancel_on_signals() -> None:
    task = asyncio.current_task()
    if task and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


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
