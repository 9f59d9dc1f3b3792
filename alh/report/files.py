"""Writes a verdict's reports as files, each whole or not at all."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from alh.files.whole_file import whole_file
from alh.model.records import RunInfo
from alh.model.verdict import Verdict
from alh.report.junit import render_junit
from alh.report.markdown import render_markdown
from alh.report.timeline import Timeline
from alh.store.run import StoredRun


@dataclass(frozen=True)
class ReportFiles:
    html: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None


def write_reports(folder: Path, verdict: Verdict) -> Path:
    """Writes every report of a stored run into its folder, and returns the path of the HTML one."""
    save_text(folder / "verdict.json", msgspec.json.format(msgspec.json.encode(verdict)).decode() + "\n")
    run, timeline = StoredRun(folder), Timeline()
    for batch in run.batches():
        timeline.feed(batch)
    html = folder / "report.html"
    write_files(
        ReportFiles(html, folder / "junit.xml", folder / "summary.md"), verdict, timeline, [run.info], {}
    )
    return html


def write_files(
    files: ReportFiles,
    verdict: Verdict,
    timeline: Timeline,
    runs: Sequence[RunInfo],
    settings: dict[str, object],
) -> None:
    if files.junit:
        save_text(files.junit, render_junit(verdict))
    if files.markdown:
        save_text(files.markdown, render_markdown(verdict))
    if files.html:
        from alh.report.html import render_html  # matplotlib takes half a second to import

        save_text(files.html, render_html(verdict, timeline, runs, settings))


def save_text(path: Path, text: str) -> None:
    with whole_file(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))
