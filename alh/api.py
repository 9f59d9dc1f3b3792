"""alh from Python. What this module exports keeps working in every later release; the rest of the package is private.

Arguments mean what the command's options of the same names do. Each function runs an event loop of its own, so
call it from a coroutine with `asyncio.to_thread`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TypeVar

from alh.engine.options import parse_faults
from alh.errors import NotReadyError, StartInterruptedError, UsageError
from alh.experiments.bench import INTERRUPTED, seed_for
from alh.experiments.compare.arms import arms_of
from alh.experiments.compare.live import ARM_S, compare_live
from alh.experiments.compare.result import Comparison
from alh.experiments.compare.stored import compare_runs
from alh.experiments.sweep.result import Sweep
from alh.experiments.sweep.run import STEP_S
from alh.experiments.sweep.run import sweep as _sweep
from alh.launch.target import Target
from alh.model.performance import Distribution, Performance
from alh.model.verdict import (
    Coverage,
    CoverageState,
    Evidence,
    Finding,
    Outcome,
    RequestCounts,
    Shape,
    Signal,
    TypeSummary,
    Verdict,
)
from alh.report.coverage import other_notes, unchecked_lines
from alh.report.files import ReportFiles
from alh.report.live import LiveDisplay
from alh.run import analyze as _analyze
from alh.server.access import Access
from alh.soak import run as _soak
from alh.soak.options import SoakOptions

__all__ = [
    "Comparison",
    "Coverage",
    "CoverageState",
    "Distribution",
    "Evidence",
    "Finding",
    "NotReadyError",
    "Outcome",
    "Performance",
    "RequestCounts",
    "Shape",
    "Signal",
    "Sweep",
    "TypeSummary",
    "UsageError",
    "Verdict",
    "analyze",
    "assert_passed",
    "compare",
    "soak",
    "sweep",
]

_Path = str | PathLike[str]
_Result = TypeVar("_Result", bound=Verdict)


def soak(
    *,
    out: _Path,
    duration_s: float,
    workload: _Path | None = None,
    rate: float | None = None,
    clients: int | None = None,
    seed: int = 0,
    slo: str | Sequence[str] = (),
    baseline: _Path | None = None,
    url: str | Sequence[str] = (),
    metrics_url: str | Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    ca_bundle: _Path | None = None,
    model: _Path | None = None,
    engine: _Path | None = None,
    vllm: _Path | None = None,
    engine_args: Sequence[str] = (),
    patch: str | Sequence[str] = (),
    fault: str | Sequence[str] = (),
    progress: bool = True,
) -> Verdict:
    """Soaks the server at `url`, or else one that it launches, and leaves the run and its reports in `out`.

    `progress` prints to standard error. Ctrl-C and SIGTERM raise `KeyboardInterrupt`, once the reports are written.
    """
    target = _target(url, metrics_url, headers, ca_bundle, model, engine, vllm, engine_args, patch, fault)
    options = SoakOptions(
        target=target,
        duration_s=duration_s,
        workload=_name(workload),
        rate=rate,
        clients=clients,
        seed=seed,
        slos=_several(slo),
        baseline=_path(baseline),
        out=Path(out),
    )
    try:
        result = _soak.soak(options, LiveDisplay() if progress else None)
    except StartInterruptedError:
        raise KeyboardInterrupt from None
    if result.interrupted:
        raise KeyboardInterrupt
    return result.verdict


def analyze(
    *runs: _Path,
    baseline: _Path | None = None,
    policy: _Path | None = None,
    slo: str | Sequence[str] = (),
    html: _Path | None = None,
    junit: _Path | None = None,
    markdown: _Path | None = None,
    column: str | Sequence[str] = (),
) -> Verdict:
    """Judges run folders or request logs, merged by time, and writes the reports that are named."""
    if not runs:
        raise UsageError("give at least one run folder or request log")
    return _analyze.analyze(
        [Path(run) for run in runs],
        _path(baseline),
        _name(policy),
        ReportFiles(_path(html), _path(junit), _path(markdown)),
        _several(slo),
        _several(column),
    )


def sweep(
    *,
    out: _Path,
    rates: Sequence[float] = (),
    clients: Sequence[int] = (),
    duration_s: float = STEP_S,
    workload: _Path | None = None,
    seed: int | None = None,
    slo: str | Sequence[str] = (),
    url: str | Sequence[str] = (),
    metrics_url: str | Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    ca_bundle: _Path | None = None,
    model: _Path | None = None,
    engine: _Path | None = None,
    vllm: _Path | None = None,
    engine_args: Sequence[str] = (),
    patch: str | Sequence[str] = (),
    fault: str | Sequence[str] = (),
    progress: bool = True,
) -> Sweep:
    """Finds the highest load that meets the SLOs: among `rates` or `clients`, or else by a search."""
    target = _target(url, metrics_url, headers, ca_bundle, model, engine, vllm, engine_args, patch, fault)
    options = _bench_options(target, out, duration_s, workload, seed, slo)
    return _unless_interrupted(partial(_sweep, options, rates, clients), progress)


def compare(
    *runs: _Path,
    out: _Path | None = None,
    policy: _Path | None = None,
    arms: _Path | None = None,
    draft_tokens: Sequence[int] = (),
    rates: Sequence[float] = (),
    clients: Sequence[int] = (),
    duration_s: float = ARM_S,
    workload: _Path | None = None,
    seed: int | None = None,
    slo: str | Sequence[str] = (),
    url: str | Sequence[str] = (),
    metrics_url: str | Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    ca_bundle: _Path | None = None,
    model: _Path | None = None,
    engine: _Path | None = None,
    vllm: _Path | None = None,
    engine_args: Sequence[str] = (),
    patch: str | Sequence[str] = (),
    fault: str | Sequence[str] = (),
    progress: bool = True,
    column: str | Sequence[str] = (),
) -> Comparison:
    """Compares stored `runs`, or a server for each `url`, or launched arms, with the first. Servers need `out`."""
    target = _target(url, metrics_url, headers, ca_bundle, model, engine, vllm, engine_args, patch, fault)
    if not (target.urls or arms or draft_tokens):
        if target != Target() or rates or clients or workload or seed is not None:
            raise UsageError("arguments for a server or its load need `url`, `arms` or `draft_tokens`")
        return compare_runs(
            [Path(run) for run in runs], _name(policy), _several(slo), _path(out), _several(column)
        )
    if runs or policy or out is None:
        raise UsageError("`url`, `arms` and `draft_tokens` need `out`, and go with neither runs nor `policy`")
    options, servers = (
        _bench_options(target, out, duration_s, workload, seed, slo),
        arms_of(target, _path(arms), draft_tokens),
    )
    return _unless_interrupted(partial(compare_live, options, servers, rates, clients), progress)


def assert_passed(verdict: Verdict) -> None:
    """Raises `AssertionError`, with the reasons, for a regression and for an inconclusive run."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    if verdict.verdict is not Outcome.PASS:
        gaps = unchecked_lines(verdict)
        lines = [*(finding.message for finding in verdict.findings), *map(str, gaps), *other_notes(verdict)]
        raise AssertionError("\n  ".join([f"{verdict.verdict}: {verdict.summary}", *lines]))


def _target(
    url: str | Sequence[str],
    metrics_url: str | Sequence[str],
    headers: Mapping[str, str] | None,
    ca_bundle: _Path | None,
    model: _Path | None,
    engine: _Path | None,
    vllm: _Path | None,
    engine_args: Sequence[str],
    patch: str | Sequence[str],
    fault: str | Sequence[str],
) -> Target:
    if isinstance(engine_args, str):
        raise UsageError("`engine_args` is a list with an item for each argument, not one string")
    header_lines = tuple(f"{name}: {value}" for name, value in (headers or {}).items())
    return Target(
        urls=_several(url),
        metrics_urls=_several(metrics_url),
        access=Access(headers=header_lines, ca_bundle=_path(ca_bundle)),
        model=_name(model),
        engine=_name(engine),
        vllm=_path(vllm),
        engine_args=tuple(map(str, engine_args)),
        patches=_several(patch),
        faults=tuple(sorted(parse_faults([*_several(fault)]))),
    )


def _bench_options(
    target: Target,
    out: _Path,
    duration_s: float,
    workload: _Path | None,
    seed: int | None,
    slo: str | Sequence[str],
) -> SoakOptions:
    return SoakOptions(
        target=target,
        duration_s=duration_s,
        workload=_name(workload),
        seed=seed_for(target, seed),
        slos=_several(slo),
        out=Path(out),
    )


def _unless_interrupted(experiment: Callable[[LiveDisplay], _Result], progress: bool) -> _Result:
    try:
        result = experiment(LiveDisplay() if progress else LiveDisplay.silent())
    except StartInterruptedError:
        raise KeyboardInterrupt from None
    if result.summary.startswith(INTERRUPTED):
        raise KeyboardInterrupt
    return result


def _several(values: str | Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _path(path: _Path | None) -> Path | None:
    return None if path is None else Path(path)


def _name(name_or_path: _Path | None) -> str | None:
    return None if name_or_path is None else fspath(name_or_path)
