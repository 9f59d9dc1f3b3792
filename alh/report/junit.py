"""The verdict as JUnit XML: a test case for the whole run, one for each signal, and one for each prompt type.

A case passes only if it was checked. There are failures only in a regression, and errors only in an inconclusive run.
"""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from alh.analysis.coverage import gaps
from alh.durations import format_duration
from alh.model.verdict import Coverage, CoverageState, Finding, Outcome, Signal, Verdict
from alh.report.coverage import coverage_lines, is_whole_run, other_notes, reasons
from alh.report.wording import kind, printable, request_counts, type_figures


def render_junit(verdict: Verdict) -> str:
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="alh")
    run = SubElement(suite, "testcase", classname="alh", name="verdict")
    if verdict.verdict is not Outcome.PASS:
        tag = "error" if verdict.verdict is Outcome.INCONCLUSIVE else "failure"
        _fail(run, tag, verdict.verdict, verdict.summary, verdict.findings)
    coverage = map(str, coverage_lines(verdict))
    _print(run, [verdict.summary, request_counts(verdict), *coverage, *other_notes(verdict)])
    _add_signals(suite, verdict)
    _add_types(suite, verdict)

    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("tests", str(len(suite)))
    indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(suites, encoding="unicode")}\n'


def _add_signals(suite: Element, verdict: Verdict) -> None:
    doubt = "Part of the run was not checked." if any(map(is_whole_run, gaps(verdict.coverage))) else None
    for signal in Signal:
        findings = [finding for finding in verdict.findings if finding.signal is signal]
        entries = [entry for entry in verdict.coverage if entry.signal is signal]
        if findings or entries:
            case = SubElement(suite, "testcase", classname="alh.signal", name=signal.value)
            _judge(case, verdict.verdict, findings, entries, doubt)


def _add_types(suite: Element, verdict: Verdict) -> None:
    findings: defaultdict[str | None, list[Finding]] = defaultdict(list)
    entries: defaultdict[str | None, list[Coverage]] = defaultdict(list)
    for finding in verdict.findings:
        findings[finding.prompt_type].append(finding)
    for entry in verdict.coverage:
        entries[entry.prompt_type].append(entry)
    shared = {finding.signal for finding in findings[None]}
    shared |= {entry.signal for entry in entries[None] if entry.state is CoverageState.UNCHECKED}
    is_run_unchecked = verdict.verdict is Outcome.INCONCLUSIVE or any(map(is_whole_run, gaps(entries[None])))
    for name in dict.fromkeys([*verdict.types, *findings, *entries]):
        if name is None:
            continue
        case = SubElement(suite, "testcase", classname="alh.prompt_type", name=printable(name))
        doubt = None
        if is_run_unchecked:
            doubt = "Part of the run was not checked."
        elif any(entry.signal in shared for entry in entries[name]):
            doubt = "An alert or a gap that names no type may include this one."
        _judge(case, verdict.verdict, findings[name], entries[name], doubt)
        if summary := verdict.types.get(name):
            _print(case, [f"{label}: {figure}" for label, figure in type_figures(summary).items()])


def _judge(
    case: Element,
    outcome: Outcome,
    findings: Sequence[Finding],
    entries: Sequence[Coverage],
    doubt: str | None,
) -> None:
    """`doubt` is why this case cannot pass, whatever its own entries say."""
    unchecked = " ".join(map(str, reasons(entries, CoverageState.UNCHECKED)))
    if findings:
        _fail(case, "failure", findings[0].signal, findings[0].message, findings)
    elif outcome is Outcome.INCONCLUSIVE and gaps(entries):
        _fail(case, "error", CoverageState.UNCHECKED, unchecked, ())
    elif excuse := unchecked or _why_not_judged(entries) or doubt:
        SubElement(case, "skipped", message=printable(excuse))


def _why_not_judged(entries: Sequence[Coverage]) -> str | None:
    if any(entry.state is CoverageState.CHECKED for entry in entries):
        return None
    return f"not applicable: {entries[0].detail}" if entries else "Only hot types are checked one by one."


def _fail(case: Element, tag: str, cause: str, message: str, findings: Sequence[Finding]) -> None:
    SubElement(case, tag, type=str(cause), message=printable(message)).text = "\n".join(
        f"at {format_duration(f.alerted_at_s)} ({kind(f)}): {printable(f.message)}" for f in findings
    )


def _print(case: Element, lines: Sequence[str]) -> None:
    SubElement(case, "system-out").text = "\n".join(map(printable, lines))
