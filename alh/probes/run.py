"""Runs checks against a server that is already up, and sums them up in one verdict."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop
from msgspec.structs import replace

from alh.errors import UsageError
from alh.launch.server import attach
from alh.launch.target import Target
from alh.probes.answers import Answers
from alh.probes.cache_rot import CacheRot
from alh.probes.conclusion import conclude, coverage_of
from alh.probes.context import Probe, ProbeContext
from alh.probes.drafts import Drafts
from alh.probes.preemption import Preemption
from alh.probes.prefix_hits import PrefixHits
from alh.probes.result import (
    SAFE_IN_PRODUCTION,
    CannotCheckError,
    CheckName,
    CheckResult,
    NotApplicableError,
    ProbeVerdict,
    Status,
)
from alh.probes.sampling import Sampling
from alh.probes.step_time import StepBaseline, StepTime
from alh.run.fitting import fit_workload
from alh.run.tasks import interruptible, restoring_signals
from alh.workload.spec import default_workload, load_spec

_INTERRUPTED = CheckResult(status=Status.COULD_NOT_CHECK, message="the probe was interrupted; run it again")


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    target: Target
    checks: tuple[CheckName, ...] = ()  # none: those that are safe in production
    workload: str | None = None
    seed: int = 0
    baseline: Path | None = None

    def __post_init__(self) -> None:
        if self.baseline and CheckName.STEP_TIME not in self.checks:
            raise UsageError("--baseline goes with --check step-time")


def probe(options: ProbeOptions, say: Callable[[str], None] = lambda _: None) -> ProbeVerdict:
    """Ctrl-C or SIGTERM during the checks gives a verdict on those that have finished."""
    with restoring_signals():
        return uvloop.run(_probe(options, say))


async def _probe(options: ProbeOptions, say: Callable[[str], None]) -> ProbeVerdict:
    baseline = StepBaseline.read(options.baseline) if options.baseline else None
    spec = load_spec(options.workload) if options.workload else None
    async with attach(options.target) as server:
        fit = await fit_workload(server, spec or load_spec(default_workload(server.model.id)), options.seed)
        context = ProbeContext(fit, fit.client(lambda _: None))
        checks = {
            name: _check(name, context, options, baseline, say)
            for name in options.checks or SAFE_IN_PRODUCTION
        }
        costs = ", ".join(f"{name} {check.cost_tokens:,}" for name, check in checks.items())
        say(f"probing {server.model.id}; at most about this many tokens will be computed: {costs}")
        started_at = context.client.clock.now()
        results = {name: _covered(name, _INTERRUPTED) for name in checks}
        with suppress(asyncio.CancelledError), interruptible():
            for name, check in checks.items():
                say(f"checking {name}")
                result = await _run(name, check, is_named=bool(options.checks))
                elapsed_s = context.client.clock.now() - started_at
                results[name] = replace(
                    result, findings=[replace(f, alerted_at_s=elapsed_s) for f in result.findings]
                )
    return conclude(fit, results)


async def _run(name: CheckName, check: Probe, is_named: bool) -> CheckResult:
    try:
        return _covered(name, await check.run())
    except CannotCheckError as reason:
        message, applies = str(reason), not isinstance(reason, NotApplicableError)
        if is_named and not applies:  # what the user asked for by name has to have been checked
            message, applies = f"{message}; to pass without it, leave out --check {name}", True
        return _covered(name, CheckResult(status=Status.COULD_NOT_CHECK, message=message), applies)


def _covered(name: CheckName, result: CheckResult, applies: bool = True) -> CheckResult:
    return replace(result, coverage=result.coverage or [coverage_of(name, result, applies)])


def _check(
    name: CheckName,
    context: ProbeContext,
    options: ProbeOptions,
    baseline: StepBaseline | None,
    say: Callable[[str], None],
) -> Probe:
    match name:
        case CheckName.ANSWERS:
            return Answers(context.fit)
        case CheckName.CACHE_ROT:
            return CacheRot(context, prompts_are_named=bool(options.workload))
        case CheckName.DRAFTS:
            return Drafts(context)
        case CheckName.PREFIX_HITS:
            return PrefixHits(context)
        case CheckName.PREEMPTION:
            return Preemption(context)
        case CheckName.SAMPLING:
            return Sampling(context, say)
        case CheckName.STEP_TIME:
            return StepTime(context, baseline)
