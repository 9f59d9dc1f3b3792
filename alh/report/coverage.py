"""A verdict's coverage in a few lines, however many types and replicas it has. Every report shows these."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from alh.analysis.policy import MinimumEffects
from alh.analysis.verdict import Coverage, CoverageState, Signal, Verdict
from alh.analysis.wording import some_of
from alh.report.wording import signal_name

_MOST_REASONS = 6
_NUMBER = re.compile(r"\d[\d,.hms]*")  # or a duration


@dataclass(frozen=True)
class CoverageLine:
    state: CoverageState
    subject: str
    detail: str = ""

    @property
    def label(self) -> str:
        return self.state.replace("_", " ")

    @property
    def text(self) -> str:
        return f"{self.subject}. {self.detail}".rstrip()

    def __str__(self) -> str:
        return f"{self.label}: {self.text}"


def coverage_lines(verdict: Verdict) -> list[CoverageLine]:
    """What is unchecked, with what to do unless the summary says it; then one line for each other state."""
    lines = reasons(verdict.coverage, CoverageState.UNCHECKED, said=verdict.summary)
    states = Counter(signal for signal, _ in {(entry.signal, entry.state) for entry in verdict.coverage})
    for state in (CoverageState.CHECKED, CoverageState.NOT_APPLICABLE):
        entries = [entry for entry in verdict.coverage if entry.state is state]
        signals = [
            _extent(alike, is_partial=states[alike[0].signal] > 1)
            for alike in _grouped(entries, lambda entry: entry.signal)
        ]
        lines += [CoverageLine(state, ", ".join(signals))] if signals else []
    return lines


def reasons(coverage: Sequence[Coverage], state: CoverageState, said: str = "") -> list[CoverageLine]:
    """A line for each thing that the entries in this state say, with those that gate first."""
    entries = sorted((entry for entry in coverage if entry.state is state), key=lambda entry: not entry.gates)
    groups = _grouped(entries, _gist)
    lines = [CoverageLine(state, _subject(alike), _detail(alike, said)) for alike in groups]
    if state is CoverageState.UNCHECKED and len(lines) > _MOST_REASONS:
        rest = [entry for alike in groups[_MOST_REASONS - 1 :] for entry in alike]
        lines[_MOST_REASONS - 1 :] = [CoverageLine(state, _subject(rest), "--json has the other reasons.")]
    return lines


def other_notes(verdict: Verdict) -> list[str]:
    """The notes that coverage does not already give."""
    details = {entry.detail for entry in verdict.coverage if entry.state is CoverageState.UNCHECKED}
    return [note for note in verdict.notes if note not in details]


def is_whole_run(entry: Coverage) -> bool:
    """A run that was cut short or fell behind leaves every signal in doubt."""
    is_unchecked = entry.state is CoverageState.UNCHECKED
    return is_unchecked and entry.signal is Signal.AVAILABILITY and not (entry.prompt_type or entry.source)


def worst_smallest_change(entries: Sequence[Coverage]) -> float | None:
    """Of one signal's checked entries: the share that would have been caught on every one of them."""
    changes = [entry.smallest_change for entry in entries if entry.smallest_change is not None]
    is_share = all(entry.signal in MinimumEffects.__struct_fields__ for entry in entries)
    return max(changes) if entries and is_share and len(changes) == len(entries) else None


def _grouped(entries: Iterable[Coverage], key: Callable[[Coverage], Hashable]) -> list[list[Coverage]]:
    groups: dict[Hashable, list[Coverage]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return list(groups.values())


def _gist(entry: Coverage) -> tuple[bool, str]:
    """Details that differ only in their subject's name and in their figures say the same thing."""
    detail = _NUMBER.sub("0", entry.detail)
    for name in (entry.prompt_type, entry.source):
        if name and name in entry.detail:
            detail = re.sub(rf"(?<!\w){re.escape(_NUMBER.sub('0', name))}(?!\w)", "", detail)
    return entry.gates, detail


def _subject(entries: Sequence[Coverage]) -> str:
    signals = dict.fromkeys("the whole run" if is_whole_run(e) else signal_name(e.signal) for e in entries)
    types, sources = _names(entries)
    subject = ", ".join(signals)
    subject += f" on {some_of(types)}" if types else ""
    subject += f" at {some_of(sources)}" if sources else ""
    only_warns = entries[0].state is CoverageState.UNCHECKED and not any(entry.gates for entry in entries)
    return f"{subject} (only warns)" if only_warns else subject


def _detail(alike: Sequence[Coverage], said: str) -> str:
    first = alike[0]
    if first.detail in said:
        return "See the verdict."
    return first.detail if all(e.detail == first.detail for e in alike) else f"The first: {first.detail}"


def _extent(entries: Sequence[Coverage], is_partial: bool) -> str:
    """Such as `acceptance length (5 types, to 3.1%)`."""
    is_checked = entries[0].state is CoverageState.CHECKED
    parts = [
        f"{len(names):,} {noun}{'s' * (len(names) > 1)}"
        for noun, names in zip(("type", "replica"), _names(entries), strict=True)
        if names and (is_partial or (is_checked and noun == "type"))
    ]
    if is_partial and not parts:
        parts.append("in part")
    if is_checked and (change := worst_smallest_change(entries)):
        parts.append(f"to {change:.1%}".replace(".0%", "%"))
    name = signal_name(entries[0].signal)
    return f"{name} ({', '.join(parts)})" if parts else name


def _names(entries: Sequence[Coverage]) -> tuple[list[str], list[str]]:
    """Their prompt types and their replicas."""
    types = dict.fromkeys(entry.prompt_type for entry in entries if entry.prompt_type)
    return list(types), list(dict.fromkeys(entry.source for entry in entries if entry.source))
