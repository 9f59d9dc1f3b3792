"""Switches on what was asked for in this process, and has each engine core confirm it with its workers."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import vllm

from . import audit, request_log
from .hooks import ENGINE_CORE, SCHEDULER, WORKER, Fuse, Hook, MissingHookError, find_class, logger
from .log_file import LogFile
from .patches import FIXES
from .releases import NEWEST_KNOWN, SAMPLER_SERIES, Bug, is_newer_than_known
from .reports import (
    ACTIVE,
    EXPECTED_ENGINES,
    FAILED,
    NOT_NEEDED,
    UNKNOWN_RELEASE,
    EngineReport,
    Outcomes,
    save_json,
)
from .sampler.patch import draw_with_kernel
from .settings import AUTO, KV_AUDIT, REQUEST_LOG, SAMPLER, Settings

# On vLLM's worker class. There it also stops a second copy of this package, and a forked process inherits it.
_OUTCOMES = "alh_outcomes"
_STARTED_AT = "ALH_ENGINE_STARTED_AT"


def start(settings: Settings) -> None:
    """A vLLM that has changed under the plugin still starts. It then sends no report, which stops a soak."""
    Fuse("the plugin").run(_switch_on, settings)


def _switch_on(settings: Settings) -> None:
    worker_class = find_class(WORKER)
    if hasattr(worker_class, _OUTCOMES):
        return
    outcomes: Outcomes = {}
    setattr(worker_class, _OUTCOMES, outcomes)

    for bug in FIXES:
        if bug.patch in settings.patches or AUTO in settings.patches:
            outcomes[bug.patch] = _patch(bug, vllm.__version__)
    if SAMPLER in settings.patches:
        outcomes[SAMPLER] = _patch_sampler(vllm.__version__)
    if settings.request_log:
        # Set in vLLM's first process and inherited, so that all data-parallel ranks log the same start.
        os.environ.setdefault(_STARTED_AT, f"{time.time():.3f}")
        outcomes[REQUEST_LOG] = _attempt(request_log.prepare, f"it goes to {settings.request_log}")
    if settings.kv_audit:
        outcomes[KV_AUDIT] = _attempt(audit.prepare, "it checksums a sample of reused blocks")
    for name, (state, why) in outcomes.items():
        log = logger.info if state in (ACTIVE, NOT_NEEDED) else logger.warning
        log("alh: %s: %s (%s)", name, state, why)

    _meet_engines(settings, outcomes)


def _patch(bug: Bug, version: str) -> tuple[str, str]:
    needed = bug.needs_patch(version)
    scope = f"it is for vLLM {bug.releases}, and this is {version}"
    if needed is None:
        return UNKNOWN_RELEASE, f"{scope}, a build that alh does not know"
    if needed:
        return _attempt(FIXES[bug], scope)
    if is_newer_than_known(version):
        scope += f", later than the newest that alh knows, {NEWEST_KNOWN}"
    return NOT_NEEDED, scope


def _patch_sampler(version: str) -> tuple[str, str]:
    if not version.startswith(f"{SAMPLER_SERIES}."):
        return UNKNOWN_RELEASE, f"it is for vLLM {SAMPLER_SERIES}, and this is {version}"
    return _attempt(draw_with_kernel, "a seed now gives another text than without it")


def _attempt(install: Callable[[], None], description: str) -> tuple[str, str]:
    try:
        install()
    except MissingHookError as error:
        return FAILED, str(error)
    return ACTIVE, description


def _meet_engines(settings: Settings, outcomes: Outcomes) -> None:
    awaiting_scheduler: list[tuple[Any, EngineReport]] = []
    guard = Fuse("the plugin's roll call")

    def configured(_: Any, config: Any) -> None:
        # Asked here because the ranks of a dense model each believe that they are the only one.
        save_json(settings.reports, EXPECTED_ENGINES, config.parallel_config.data_parallel_size)

    def workers_ready(core: Any, _: Any) -> None:
        report = _roll_call(core, outcomes)
        if report.problems():
            _publish(report, settings)
        else:
            awaiting_scheduler.append((core, report))

    def scheduler_ready(scheduler: Any, _: None) -> None:
        if awaiting_scheduler:
            core, report = awaiting_scheduler.pop()
            _observe(core, scheduler, report, settings)
            _publish(report, settings)

    Hook("vllm.engine.arg_utils.EngineArgs", "create_engine_config").after(partial(guard.run, configured))
    # Not `__init__`: a spawned engine core is already inside it when it loads its plugins.
    Hook(ENGINE_CORE, "_initialize_kv_caches").after(partial(guard.run, workers_ready))
    Hook(SCHEDULER, "__init__").after(partial(guard.run, scheduler_ready))


def _roll_call(core: Any, outcomes: Outcomes) -> EngineReport:
    parallel = core.vllm_config.parallel_config
    report = EngineReport(
        rank=getattr(parallel, "data_parallel_index", parallel.data_parallel_rank),
        outcomes=dict(outcomes),
        # A built-in, so that a worker without the plugin answers None instead of failing.
        workers=core.model_executor.collective_rpc(getattr, args=(_OUTCOMES, None)),
    )
    scheduler_class = core.vllm_config.scheduler_config.get_scheduler_cls()
    if not issubclass(scheduler_class, find_class(SCHEDULER)):
        why = f"{scheduler_class.__name__} does not derive from vLLM's scheduler"
        report.outcomes.update(dict.fromkeys(report.active, (FAILED, why)))
    return report


def _observe(core: Any, scheduler: Any, report: EngineReport, settings: Settings) -> None:
    def fuse(feature: str) -> Fuse:
        def stopped(why: str) -> None:
            report.stopped[feature] = why
            report.save(settings.reports)

        return Fuse(feature, stopped)

    if settings.request_log:
        try:
            file = LogFile(settings.request_log, settings.request_log_mb, report.rank)
        except OSError as error:
            report.outcomes[REQUEST_LOG] = FAILED, str(error)
        else:
            request_log.attach(scheduler, file, float(os.environ[_STARTED_AT]), fuse(REQUEST_LOG))
    if settings.kv_audit:
        audit.attach(core, scheduler, report.audit, partial(report.save, settings.reports), fuse(KV_AUDIT))


def _publish(report: EngineReport, settings: Settings) -> None:
    for problem in report.problems():
        logger.error("alh: %s", problem)
    report.save(settings.reports)
