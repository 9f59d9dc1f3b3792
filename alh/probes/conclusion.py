"""From the checks' results to a probe's verdict, by the same fold as a soak's, and its table."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from alh.analysis.coverage import checked, fold, not_applicable, unchecked
from alh.model.verdict import Coverage, CoverageState, RequestCounts
from alh.probes.result import CheckName, CheckResult, ProbeVerdict, Status
from alh.report.terminal import plain, print_conclusion
from alh.run.fitting import Fit


def coverage_of(name: CheckName, result: CheckResult, applies: bool = True) -> Coverage:
    if result.status is not Status.COULD_NOT_CHECK:
        return checked(name.signal, f"{name}: {result.message}.")
    if applies:
        return unchecked(name.signal, f"{name} could not be checked: {result.message}.")
    return not_applicable(name.signal, f"{name} does not apply: {result.message}.")


def standing(result: CheckResult) -> str:
    """Its status in words that tell apart the two reasons for `could_not_check`."""
    if result.status is not Status.COULD_NOT_CHECK:
        return result.status.value
    is_gap = any(entry.state is CoverageState.UNCHECKED for entry in result.coverage)
    return "unchecked" if is_gap else "not applicable"


def conclude(fit: Fit, results: Mapping[CheckName, CheckResult]) -> ProbeVerdict:
    findings = [finding for result in results.values() for finding in result.findings]
    coverage = [entry for result in results.values() for entry in result.coverage]
    left_out = [entry.detail for entry in coverage if entry.state is not CoverageState.CHECKED]
    return ProbeVerdict(
        verdict=fold(findings, coverage),
        summary=_summary(results),
        requests=RequestCounts(sent=0, ok=0, failed=0),  # a probe sends no workload traffic
        types={},
        findings=findings,
        notes=[
            *dict.fromkeys(left_out),
            *(note for result in results.values() for note in result.notes),
            *fit.front_notices,
            *fit.notices,
            *fit.known_bugs(),
        ],
        coverage=coverage,
        checks=dict(results),
        model=fit.server.model.id,
    )


def _summary(results: Mapping[CheckName, CheckResult]) -> str:
    verbs = {
        "fail": "failed",
        "unchecked": "could not be checked",
        "pass": "passed",
        "not applicable": "did not apply",
    }
    having = {
        verb: [name for name in results if standing(results[name]) == word] for word, verb in verbs.items()
    }
    return "; ".join(f"{', '.join(names)} {verb}" for verb, names in having.items() if names) + "."


def print_checks(verdict: ProbeVerdict) -> None:
    table = Table("check", "result", "what it showed", box=box.SIMPLE_HEAD, show_edge=False)
    styles = {"pass": "green", "fail": "red", "unchecked": "yellow", "not applicable": "dim"}
    for name, result in verdict.checks.items():
        table.add_row(name, plain(standing(result), styles[standing(result)]), plain(result.message))
    console = Console(highlight=False)
    console.print(table)
    console.line()
    in_table = {entry.detail for entry in verdict.coverage}
    print_conclusion(console, verdict, [note for note in verdict.notes if note not in in_table])
