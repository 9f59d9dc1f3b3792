"""A probe's checks as one table."""

from rich import box
from rich.console import Console
from rich.table import Table

from alh.probes.result import ProbeVerdict, Status
from alh.report.terminal import plain, print_conclusion


def print_checks(verdict: ProbeVerdict) -> None:
    table = Table("check", "result", "what it showed", box=box.SIMPLE_HEAD, show_edge=False)
    styles = {Status.PASS: "green", Status.FAIL: "red", Status.COULD_NOT_CHECK: "yellow"}
    for name, result in verdict.checks.items():
        table.add_row(
            name, plain(result.status.replace("_", " "), styles[result.status]), plain(result.message)
        )
    console = Console(highlight=False)
    console.print(table)
    console.line()
    print_conclusion(console, verdict, verdict.notes)
