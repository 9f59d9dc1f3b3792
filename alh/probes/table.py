"""A probe's checks as one table."""

from rich import box
from rich.console import Console
from rich.table import Table

from alh.probes.conclusion import standing
from alh.probes.result import ProbeVerdict
from alh.report.terminal import plain, print_conclusion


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
