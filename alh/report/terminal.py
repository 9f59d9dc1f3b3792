"""The closing summary: what happened, and what to try next."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from alh.durations import format_duration
from alh.model.verdict import CoverageState, Finding, Outcome, Verdict
from alh.report.coverage import CoverageLine, coverage_lines, other_notes
from alh.report.wording import (
    STATISTICS,
    kind,
    next_step,
    printable,
    ranked_types,
    request_counts,
    throughput,
    timing_rows,
    type_figures,
)

_TYPES_SHOWN = 8
_FINDINGS_SHOWN = 20
_WIDEST_UNBROKEN = 11


def plain(text: str, style: str = "") -> Text:
    """Text from users and servers, shown as it is: neither markup nor terminal control codes."""
    return Text(printable(text), style)


def finding_line(finding: Finding) -> Text:
    heading = f"ALERT at {format_duration(finding.alerted_at_s)} ({kind(finding)}) "
    return Text.assemble((heading, "bold red"), plain(finding.message))


def outcome_line(verdict: Verdict) -> Text:
    colours = {Outcome.PASS: "green", Outcome.REGRESSION: "red", Outcome.INCONCLUSIVE: "yellow"}
    heading = f"{verdict.verdict.upper()}: "
    return Text.assemble((heading, f"bold {colours[verdict.verdict]}"), plain(verdict.summary))


def types_table(verdict: Verdict) -> Table:
    alerted = {finding.prompt_type for finding in verdict.findings}
    ranked = ranked_types(verdict)
    has_sentinels = any(summary.sentinel_baseline for summary in verdict.types.values())
    headings = [
        "requests",
        "AL",
        "hit rate",
        "TTFT p50",
        "TPOT p50",
        *(["sentinel AL"] if has_sentinels else []),
    ]
    table = Table("type", box=box.SIMPLE_HEAD, show_edge=False, caption_justify="left")
    for heading in headings:
        table.add_column(heading, justify="right")
    for name in ranked[:_TYPES_SHOWN]:
        figures = type_figures(verdict.types[name])
        table.add_row(plain(name), *map(figures.get, headings), style="red" if name in alerted else None)
    if len(ranked) > _TYPES_SHOWN:
        table.caption = f" and {len(ranked) - _TYPES_SHOWN} more types"
    return table


def figures_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """Each row is a name and its figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for place, heading in enumerate(headings):
        # In a narrow terminal the headings wrap, and a figure keeps its unit.
        width = min(max(len(row[place]) for row in rows), _WIDEST_UNBROKEN)
        table.add_column(
            plain(heading), justify="right" if place else "left", overflow="fold", min_width=width
        )
    for row in rows:
        table.add_row(*map(plain, row))
    return table


def print_summary(verdict: Verdict) -> None:
    console = Console(highlight=False)
    if verdict.types:
        console.print(types_table(verdict))
        console.line()
    if verdict.requests.sent:
        console.print(request_counts(verdict))
    if verdict.performance:
        console.print(throughput(verdict.performance), soft_wrap=True)
        if rows := timing_rows(verdict.performance):
            console.line()
            console.print(figures_table(("", *STATISTICS), rows))
            console.line()
    print_conclusion(console, verdict, other_notes(verdict), coverage_lines(verdict))


def print_conclusion(
    console: Console, verdict: Verdict, notes: Sequence[str], coverage: Sequence[CoverageLine] = ()
) -> None:
    lines = [finding_line(finding) for finding in verdict.findings[:_FINDINGS_SHOWN]]
    if len(verdict.findings) > _FINDINGS_SHOWN:
        lines.append(
            Text(f"and {len(verdict.findings) - _FINDINGS_SHOWN} more alerts; --json lists them all")
        )
    lines += [plain(f"note: {note}", "dim") for note in notes]
    for each in coverage:
        style = "bold yellow" if each.state is CoverageState.UNCHECKED else "bold"
        lines.append(Text.assemble((f"{each.label}: ", style), plain(each.text)))
    lines.append(outcome_line(verdict))
    standing = [finding for finding in verdict.findings if finding.resolved_at_s is None]
    lines += [Text(f"Next: {step}") for step in dict.fromkeys(map(next_step, standing))]
    for line in lines:
        console.print(line, soft_wrap=True)
