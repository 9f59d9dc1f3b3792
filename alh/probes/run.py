"""Runs checks against a server that is already up, and sums them up in one verdict."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop
from msgspec.structs import replace

from alh.analysis.verdict import Outcome, RequestCounts
from alh.errors import UsageError
from alh.fitting import Fit, fit_workload
from alh.interruption import interruptible, restoring_signals
from alh.launch.server import attach
from alh.launch.target import Target
from alh.probes.cache_rot import CacheRot
from alh.probes.lab import Check, Lab
from alh.probes.preemption import Preemption
from alh.probes.prefix_hits import PrefixHits
from alh.probes.result import (
    SAFE_IN_PRODUCTION,
    CannotCheckError,
    CheckName,
    CheckResult,
    ProbeVerdict,
    Status,
)
from alh.probes.sampling import Sampling
from alh.probes.step_time import StepBaseline, StepTime
from alh.workload.spec import default_workload, is_canary, load_spec

_INTERRUPTED = CheckResult(status=Status.COULD_NOT_CHECK, message="the probe was interrupted")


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
        lab = Lab(fit, fit.client(lambda _: None))
        checks = {
            name: _check(name, lab, options, baseline, say) for name in options.checks or SAFE_IN_PRODUCTION
        }
        costs = ", ".join(f"{name} {check.cost_tokens:,}" for name, check in checks.items())
        say(f"probing {server.model.id}; at most about this many tokens will be computed: {costs}")
        started_at = lab.client.clock.now()
        results = dict.fromkeys(checks, _INTERRUPTED)
        with suppress(asyncio.CancelledError), interruptible():
            for name, check in checks.items():
                say(f"checking {name}")
                try:
                    result = await check.run()
                except CannotCheckError as reason:
                    result = CheckResult(status=Status.COULD_NOT_CHECK, message=str(reason))
                elapsed_s = lab.client.clock.now() - started_at
                results[name] = replace(
                    result, findings=[replace(f, alerted_at_s=elapsed_s) for f in result.findings]
                )
    return _verdict(options, fit, results)


def _check(
    name: CheckName,
    lab: Lab,
    options: ProbeOptions,
    baseline: StepBaseline | None,
    say: Callable[[str], None],
) -> Check:
    match name:
        case CheckName.CACHE_ROT:
            return CacheRot(lab, knows_prompts=bool(options.workload) or is_canary(lab.fit.server.model.id))
        case CheckName.PREFIX_HITS:
            return PrefixHits(lab)
        case CheckName.PREEMPTION:
            return Preemption(lab)
        case CheckName.SAMPLING:
            return Sampling(lab, say)
        case CheckName.STEP_TIME:
            return StepTime(lab, baseline)


def _verdict(options: ProbeOptions, fit: Fit, results: Mapping[CheckName, CheckResult]) -> ProbeVerdict:
    having = {
        status: [name for name, result in results.items() if result.status is status] for status in Status
    }
    # What the user asked for by name has to have been checked, and naming prompts asks for cache-rot.
    could_rot = fit.survey.speculating and fit.survey.caching
    demanded = options.checks or ([CheckName.CACHE_ROT] if options.workload and could_rot else [])
    interrupted = _INTERRUPTED in results.values()
    if having[Status.FAIL]:
        outcome = Outcome.REGRESSION
    elif interrupted or not having[Status.PASS] or set(demanded) & set(having[Status.COULD_NOT_CHECK]):
        outcome = Outcome.INCONCLUSIVE
    else:
        outcome = Outcome.PASS
    verbs = {Status.FAIL: "failed", Status.COULD_NOT_CHECK: "could not be checked", Status.PASS: "passed"}
    summary = "; ".join(
        f"{', '.join(having[status])} {verb}" for status, verb in verbs.items() if having[status]
    )
    unchecked = [
        f"{name} could not be checked: {results[name].message}." for name in having[Status.COULD_NOT_CHECK]
    ]
    return ProbeVerdict(
        verdict=outcome,
        summary=f"{summary}.",
        requests=RequestCounts(sent=0, ok=0, failed=0),  # a probe sends no workload traffic
        types={},
        findings=[finding for result in results.values() for finding in result.findings],
        notes=[
            *unchecked,
            *(note for result in results.values() for note in result.notes),
            *fit.notices,
            *fit.known_bugs(),
        ],
        checks=dict(results),
        model=fit.server.model.id,
    )
