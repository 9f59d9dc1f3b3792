"""The verdict as JUnit XML: a test case for the whole run, and one for each prompt type."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from alh.analysis.verdict import Finding, Outcome, Verdict
from alh.durations import format_duration
from alh.report.wording import kind, printable, request_counts, type_figures


def render_junit(verdict: Verdict) -> str:
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="alh")
    run = SubElement(suite, "testcase", classname="alh", name="verdict")
    inconclusive = verdict.verdict is Outcome.INCONCLUSIVE
    if verdict.verdict is not Outcome.PASS:
        _fail(run, "error" if inconclusive else "failure", verdict.verdict, verdict.summary, verdict.findings)
    _print(run, [verdict.summary, request_counts(verdict), *verdict.notes])

    by_type: dict[str, list[Finding]] = {name: [] for name in verdict.types}
    for finding in verdict.findings:
        if finding.prompt_type is not None:
            by_type.setdefault(finding.prompt_type, []).append(finding)
    for name, findings in by_type.items():
        case = SubElement(suite, "testcase", classname="alh.prompt_type", name=printable(name))
        if findings:
            _fail(case, "failure", findings[0].signal, findings[0].message, findings)
        elif inconclusive:
            SubElement(case, "skipped", message="the run was inconclusive")
        if name in verdict.types:
            _print(
                case, [f"{label}: {figure}" for label, figure in type_figures(verdict.types[name]).items()]
            )

    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("tests", str(len(suite)))
    indent(suites)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(suites, encoding="unicode")}\n'


def _fail(case: Element, tag: str, cause: str, message: str, findings: Sequence[Finding]) -> None:
    SubElement(case, tag, type=str(cause), message=printable(message)).text = "\n".join(
        f"at {format_duration(f.alerted_at_s)} ({kind(f)}): {printable(f.message)}" for f in findings
    )


def _print(case: Element, lines: Sequence[str]) -> None:
    SubElement(case, "system-out").text = "\n".join(map(printable, lines))
