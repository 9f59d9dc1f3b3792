"""Where every check writes: one open finding for each signal and subject, and one note for each topic."""

from collections import deque
from typing import Any

from msgspec.structs import replace

from alh.model.policy import Policy
from alh.model.verdict import Evidence, Finding, Shape, Signal

Subject = tuple[Signal, str | None, str | None, Evidence | None]

# So that a watch of months stays small, and its verdict readable.
_MAX_OPEN = 5000
_MAX_RESOLVED = 200
_MAX_NOTES = 100
_MAX_WARNINGS_PER_SIGNAL = 3


def subject(finding: Finding) -> Subject:
    """What a finding is about. No two open findings have the same."""
    # That the engine died, or that a probe failed, is news even where its symptoms were reported first.
    direct = finding.evidence if finding.evidence in (Evidence.ENGINE, Evidence.PROBE) else None
    return finding.signal, finding.prompt_type, finding.source, direct


class FindingLog:
    def __init__(self, policy: Policy) -> None:
        self.resolves = policy.resolve_alerts
        self._warn_only = policy.warn_only
        self._open: dict[Subject, Finding] = {}
        self._resolved: deque[Finding] = deque(maxlen=_MAX_RESOLVED)
        self._notes: dict[str, str] = {}
        self._unread: list[Finding] = []

    def alert(
        self,
        signal: Signal,
        now_s: float,
        message: str,
        evidence: Evidence,
        *,
        shape: Shape = Shape.STEP,
        prompt_type: str | None = None,
        source: str | None = None,
        baseline: float | None = None,
        current: float | None = None,
        **details: Any,
    ) -> Finding:
        """Make a finding and report it. `details` are its other fields."""
        finding = Finding(
            signal=signal,
            prompt_type=prompt_type,
            shape=shape,
            alerted_at_s=now_s,
            baseline=None if baseline is None else float(baseline),
            current=None if current is None else float(current),
            message=message,
            evidence=evidence,
            source=source or None,
            **details,
        )
        self.report(finding)
        return finding

    def report(self, finding: Finding) -> None:
        """The first report stands. A later one can only add what a fresh twin showed."""
        key = subject(finding)
        if first := self._open.get(key):
            if first.fresh_twin is None and finding.fresh_twin is not None:
                self._open[key] = replace(
                    first,
                    fresh_twin=finding.fresh_twin,
                    cache_damaged=finding.cache_damaged,
                    message=f"{first.message} Later, {finding.message}",
                )
        # A run has only one start, so what was wrong from the start cannot come back as that.
        elif finding.shape is not Shape.LEVEL or all(subject(past) != key for past in self._resolved):
            self.adopt(finding)
            if finding.signal not in self._warn_only and key in self._open:
                self._unread.append(finding)

    def adopt(self, finding: Finding) -> None:
        """Hold a finding as open, with no new alert."""
        if len(self._open) < _MAX_OPEN:
            self._open.setdefault(subject(finding), finding)

    def resolve(self, key: Subject, now_s: float) -> None:
        """Does nothing unless the policy lets alerts resolve, and this one is open."""
        if self.resolves and key in self._open:
            self._resolved.append(replace(self._open.pop(key), resolved_at_s=now_s))

    def withdraw(self, finding: Finding) -> None:
        del self._open[subject(finding)]

    def note(self, text: str, topic: str | None = None) -> None:
        """A later note on the same topic replaces the earlier one. Past the limit, the stalest goes."""
        self._notes.pop(topic or text, None)
        self._notes[topic or text] = text
        if len(self._notes) > _MAX_NOTES:
            del self._notes[next(iter(self._notes))]

    def retract(self, *notes: str) -> None:
        for text in notes:
            self._notes.pop(text, None)

    def get(self, key: Subject) -> Finding | None:
        return self._open.get(key)

    def about(self, signal: Signal, source: str | None = None) -> list[Finding]:
        """The open findings, warnings included."""
        return [f for f in self._open.values() if f.signal is signal and f.source == source]

    def take_unread(self) -> list[Finding]:
        unread, self._unread = self._unread, []
        return unread

    @property
    def open_alerts(self) -> list[Finding]:
        return [f for f in self._open.values() if f.signal not in self._warn_only]

    @property
    def findings(self) -> list[Finding]:
        resolved = [f for f in self._resolved if f.signal not in self._warn_only]
        return sorted(resolved + self.open_alerts, key=lambda finding: finding.alerted_at_s)

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes.values())
        for signal in dict.fromkeys(self._warn_only):
            warnings = [f for f in self._open.values() if f.signal is signal]
            notes += [f"Warning only ({signal}): {f.message}" for f in warnings[:_MAX_WARNINGS_PER_SIGNAL]]
            if (more := len(warnings) - _MAX_WARNINGS_PER_SIGNAL) > 0:
                notes.append(f"Warning only ({signal}): and {more} more.")
        return notes
