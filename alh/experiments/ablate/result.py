"""What each arm showed and what that points to, as a table and as the JSON that `ablate --json` prints."""

from collections.abc import Sequence

from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table

from alh.model.performance import Performance
from alh.model.verdict import Coverage, CoverageState, Finding, Outcome, Signal
from alh.report.terminal import plain
from alh.report.wording import signal_name


class ArmResult(Struct, frozen=True, kw_only=True):
    name: str
    verdict: Outcome
    summary: str
    run: str  # its folder
    requests: int = 0  # that succeeded
    patches: tuple[str, ...] = ()
    findings: list[Finding] = []
    coverage: list[Coverage] = []
    performance: Performance | None = None
    points_to: str | None = None  # set where this arm stops what the first one shows

    @property
    def signals(self) -> set[Signal]:
        return {finding.signal for finding in self.findings}

    @property
    def unjudged(self) -> set[Signal]:
        judged = {entry.signal for entry in self.coverage if entry.state is CoverageState.CHECKED}
        return {entry.signal for entry in self.coverage} - judged


class Ablation(Struct, frozen=True, kw_only=True):
    verdict: Outcome  # the worst of the arms'
    conclusion: str
    arms: list[ArmResult]
    notes: list[str]


def cures(reference: ArmResult, arm: ArmResult) -> bool:
    """An arm proves nothing if it fails in some other way, or has switched off the very signal that regressed."""
    return arm.verdict is Outcome.PASS and bool(reference.signals - arm.unjudged)


def conclude(arms: Sequence[ArmResult], notes: Sequence[str]) -> Ablation:
    outcomes = {arm.verdict for arm in arms}
    worst = next(o for o in (Outcome.REGRESSION, Outcome.INCONCLUSIVE, Outcome.PASS) if o in outcomes)
    thin = [
        f"`{arm.name}` served under half as many requests as `{arms[0].name}`, so it had less chance to drift."
        for arm in arms
        if cures(arms[0], arm) and arm.requests < arms[0].requests / 2
    ]
    return Ablation(verdict=worst, conclusion=_conclusion(*arms), arms=list(arms), notes=[*notes, *thin])


def _conclusion(reference: ArmResult, *others: ArmResult) -> str:
    if reference.verdict is Outcome.INCONCLUSIVE:
        return f"`{reference.name}` was inconclusive, so the other arms have nothing to be compared with."
    if reference.verdict is Outcome.PASS:
        if worse := [arm for arm in others if arm.findings]:
            return f"`{reference.name}` passes; {_names(worse)} brought on a regression."
        return (
            f"`{reference.name}` passes, so there is nothing to explain. A slow drift may need a longer run."
        )
    cured = [arm for arm in others if cures(reference, arm)]
    same = [arm for arm in others if arm.signals & reference.signals]
    sentences = [f"`{reference.name}` regresses in {', '.join(sorted(reference.signals))}."]
    if cured:
        causes = "; ".join(arm.points_to or arm.name for arm in cured)
        sentences.append(f"That stops with {_names(cured)}, which points to: {causes}.")
    else:
        sentences.append("No arm stops it.")
    if same:
        sentences.append(f"It goes on with {_names(same)}.")
    if blind := [arm for arm in others if arm.verdict is Outcome.PASS and not cures(reference, arm)]:
        sentences.append(f"With {_names(blind)} there is no such signal to judge.")
    return " ".join(sentences)


def _names(arms: Sequence[ArmResult]) -> str:
    return ", ".join(f"`{arm.name}`" for arm in arms)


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
