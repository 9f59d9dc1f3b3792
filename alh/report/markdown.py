"""The verdict as GitHub's Markdown, short enough for a step summary, which may not pass 1 MiB."""

import re
from collections.abc import Sequence

from alh.durations import format_duration
from alh.model.verdict import Verdict
from alh.report.coverage import coverage_lines, other_notes
from alh.report.wording import (
    STATISTICS,
    kind,
    printable,
    ranked_types,
    request_counts,
    throughput,
    timing_rows,
    type_figures,
)

_MOST_ROWS = 60
_MOST_CHARS = 600  # of one cell
# Inline markup, table bars, mathematics, and what would become a link or an emoji.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$@#]|:(?=\S)|(?<=www)\.|^[-+]|(?<=\d)[.)](?= )", re.IGNORECASE)


def render_markdown(verdict: Verdict) -> str:
    blocks = [f"## alh: {verdict.verdict}", escaped(verdict.summary)]
    if verdict.requests.sent or verdict.requests.unsent:
        blocks.append(f"{request_counts(verdict)}.")
    if verdict.findings:
        alerts = [(format_duration(f.alerted_at_s), kind(f), f.message) for f in verdict.findings]
        blocks.append(table(("Alert at", "Signal", "What happened"), alerts))
    if verdict.performance and (rates := throughput(verdict.performance)):
        blocks.append(f"{rates}.")
    if verdict.performance and (rows := timing_rows(verdict.performance)):
        blocks.append(table(("Time", *STATISTICS), rows))
    if coverage := [(line.label, line.text) for line in coverage_lines(verdict)]:
        blocks.append(table(("Coverage", "Of"), coverage))
    if notes := other_notes(verdict):
        blocks.append(table(("Notes",), [(note,) for note in notes]))
    if figures := {name: type_figures(verdict.types[name]) for name in ranked_types(verdict)}:
        headings = ("prompt type", *next(iter(figures.values())))
        rendered = table(headings, [(name, *row.values()) for name, row in figures.items()])
        blocks += [f"<details><summary>Prompt types ({len(figures):,})</summary>", rendered, "</details>"]
    return "\n\n".join(blocks) + "\n"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [
        headings,
        ["---"] * len(headings),
        *([escaped(cell) for cell in row] for row in rows[:_MOST_ROWS]),
    ]
    rendered = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return rendered + (f"\n\nand {len(rows) - _MOST_ROWS:,} more." if len(rows) > _MOST_ROWS else "")


def escaped(text: str) -> str:
    text = printable(text)
    if len(text) > _MOST_CHARS:
        text = f"{text[:_MOST_CHARS]}..."
    return text if text == "-" else _MARKUP.sub(r"\\\g<0>", text)
