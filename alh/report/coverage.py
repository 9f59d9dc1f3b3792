"""A verdict's coverage in a few lines, however many types and replicas it has. Every report shows these."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from alh.analysis.wording import some_of
from alh.model.policy import MinimumEffects
from alh.model.verdict import Coverage, CoverageState, Signal, Verdict
from alh.report.wording import signal_name

_Item = TypeVar("_Item")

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
    """What is unchecked, then one line for each other state."""
    lines = unchecked_lines(verdict)
    states = Counter(signal for signal, _ in {(entry.signal, entry.state) for entry in verdict.coverage})
    for state in (CoverageState.CHECKED, CoverageState.NOT_APPLICABLE):
        entries = [entry for entry in verdict.coverage if entry.state is state]
        signals = [
            _extent(alike, is_partial=states[alike[0].signal] > 1)
            for alike in _grouped(entries, lambda entry: entry.signal)
        ]
        lines += [CoverageLine(state, ", ".join(signals))] if signals else []
    return lines


def unchecked_lines(verdict: Verdict) -> list[CoverageLine]:
    """With what to do, and without what the summary or an open alert already says."""
    alerted = {(f.signal, f.prompt_type, f.source) for f in verdict.findings if f.resolved_at_s is None}
    entries = [
        e for e in verdict.coverage if is_whole_run(e) or (e.signal, e.prompt_type, e.source) not in alerted
    ]
    return reasons(entries, CoverageState.UNCHECKED, said=verdict.summary)


def reasons(coverage: Sequence[Coverage], state: CoverageState, said: str = "") -> list[CoverageLine]:
    """A line for each thing that the entries in this state say, with those that gate first."""
    entries = sorted((entry for entry in coverage if entry.state is state), key=lambda entry: not entry.gates)
    of_one_signal = _grouped(entries, lambda entry: (entry.signal, _gist(entry)))
    # Signals share a line only where it holds for each of them on every type and replica that it names.
    merged = _grouped(of_one_signal, lambda alike: (_gist(alike[0]), *map(tuple, _names(alike))))
    groups = [list(chain.from_iterable(alike)) for alike in merged]
    lines = [_line(alike, said) for alike in groups]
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


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _gist(entry: Coverage) -> tuple[bool, str]:
    """Details that differ only in their subject's name and in their figures say the same thing."""
    detail = _NUMBER.sub("0", entry.detail)
    for name in (entry.prompt_type, entry.source):
        if name and name in entry.detail:
            detail = re.sub(rf"(?<!\w){re.escape(_NUMBER.sub('0', name))}(?!\w)", "", detail)
    return entry.gates, detail


def _line(alike: Sequence[Coverage], said: str) -> CoverageLine:
    first = alike[0]
    is_same = all(entry.detail == first.detail for entry in alike)
    if first.detail in said:  # where the summary also names those that share its detail
        return CoverageLine(first.state, _subject(alike, with_names=not is_same), "See the verdict.")
    return CoverageLine(
        first.state, _subject(alike), first.detail if is_same else f"The first: {first.detail}"
    )


def _subject(entries: Sequence[Coverage], with_names: bool = True) -> str:
    subject = ", ".join(dict.fromkeys(signal_name(entry.signal) for entry in entries))
    if any(map(is_whole_run, entries)):
        subject = "the whole run"
    elif with_names:
        types, sources = _names(entries)
        subject += f" on {some_of(types)}" if types else ""
        subject += f" at {some_of(sources)}" if sources else ""
    only_warns = entries[0].state is CoverageState.UNCHECKED and not any(entry.gates for entry in entries)
    return f"{subject} (only warns)" if only_warns else subject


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
