"""An ablation as one table."""

from rich import box
from rich.console import Console
from rich.table import Table

from alh.experiments.ablate.result import Ablation, ArmResult
from alh.model.verdict import Outcome
from alh.report.terminal import plain
from alh.report.wording import signal_name


def print_ablation(ablation: Ablation) -> None:
    table = Table(
        "arm", "verdict", "requests", "what it showed", "points to", box=box.SIMPLE_HEAD, show_edge=False
    )
    for arm in ablation.arms:
        name = arm.name + (f" ({', '.join(arm.patches)})" if arm.patches else "")
        cells = name, arm.verdict, f"{arm.requests:,}", _showed(arm), arm.points_to or ""
        table.add_row(*map(plain, cells), style="red" if arm.findings else None)
    console = Console(highlight=False)
    console.print(table)
    console.line()
    for line in (*(plain(f"note: {note}", "dim") for note in ablation.notes), plain(ablation.conclusion)):
        console.print(line, soft_wrap=True)


def _showed(arm: ArmResult) -> str:
    if not arm.findings:
        return "no drift" if arm.verdict is Outcome.PASS else arm.summary
    parts = []
    for signal in sorted(arm.signals):
        types = {finding.prompt_type for finding in arm.findings if finding.signal == signal} - {None}
        where = f" on {len(types)} type{'s' * (len(types) > 1)}" if types else ""
        parts.append(signal_name(signal) + where)  # in words, so that a narrow column can wrap it
    return ", ".join(parts)
