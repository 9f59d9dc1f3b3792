"""Shows an experiment's page in the terminal, and writes it as JSON, Markdown and HTML."""

from pathlib import Path

import msgspec
from rich.console import Console

from alh.report import markdown
from alh.report.files import save_text
from alh.report.page import Page
from alh.report.terminal import figures_table, outcome_line, plain

_LOG_WIDTH = 160


def print_page(page: Page) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    for sheet in page.sheets:
        if sheet.rows and not sheet.is_detail:
            console.print(plain(sheet.title, "bold"), figures_table(sheet.headings, sheet.cells))
            console.line()
    for line in (*(plain(f"note: {note}", "dim") for note in page.notes), outcome_line(page.verdict)):
        console.print(line, soft_wrap=True)


def write_page(folder: Path, page: Page) -> Path:
    """Returns the path of the HTML."""
    from alh.report.html import render_page  # matplotlib takes half a second to import

    save_text(
        folder / f"{page.command}.json",
        msgspec.json.format(msgspec.json.encode(page.verdict)).decode() + "\n",
    )
    save_text(folder / "summary.md", _markdown(page))
    save_text(html := folder / "report.html", render_page(page))
    return html


def _markdown(page: Page) -> str:
    blocks = [f"## alh {page.command}: {page.verdict.verdict}", markdown.escaped(page.verdict.summary)]
    for sheet in page.sheets:
        if sheet.rows:
            title, table = markdown.escaped(sheet.title), markdown.table(sheet.headings, sheet.cells)
            blocks += (
                ["<details><summary>By prompt type</summary>", title, table, "</details>"]
                if sheet.is_detail
                else [f"### {title}", table]
            )
    if page.notes:
        blocks.append(markdown.table(("Notes",), [(note,) for note in page.notes]))
    return "\n\n".join(blocks) + "\n"
