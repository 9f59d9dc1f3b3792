"""alh from Python. What this module exports keeps working in every later release; the rest of the package is private.

Arguments mean what the command's options of the same names do. Each function runs an event loop of its own, so
call it from a coroutine with `asyncio.to_thread`.
"""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path

from alh.engine.options import parse_faults
from alh.errors import NotReadyError, StartInterruptedError, UsageError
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
    "TypeSummary",
    "UsageError",
    "Verdict",
    "analyze",
    "assert_passed",
    "soak",
]

_Path = str | PathLike[str]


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
    if isinstance(engine_args, str):
        raise UsageError("`engine_args` is a list with an item for each argument, not one string")
    header_lines = tuple(f"{name}: {value}" for name, value in (headers or {}).items())
    target = Target(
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
    )


def assert_passed(verdict: Verdict) -> None:
    """Raises `AssertionError`, with the reasons, for a regression and for an inconclusive run."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    if verdict.verdict is not Outcome.PASS:
        gaps = unchecked_lines(verdict)
        lines = [*(finding.message for finding in verdict.findings), *map(str, gaps), *other_notes(verdict)]
        raise AssertionError("\n  ".join([f"{verdict.verdict}: {verdict.summary}", *lines]))


def _several(values: str | Sequence[str]) -> tuple[str, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


def _path(path: _Path | None) -> Path | None:
    return None if path is None else Path(path)


def _name(name_or_path: _Path | None) -> str | None:
    return None if name_or_path is None else fspath(name_or_path)
