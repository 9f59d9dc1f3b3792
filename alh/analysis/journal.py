"""Where every judge writes: one finding for each signal and subject, and one note for each topic."""

from msgspec.structs import replace

from alh.analysis.policy import Policy
from alh.analysis.verdict import Evidence, Finding, Signal

_MAX_FINDINGS = 5000
_MAX_NOTES = 100
_MAX_WARNINGS_PER_SIGNAL = 3


class Journal:
    def __init__(self, policy: Policy) -> None:
        self._warn_only = policy.warn_only
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._notes: dict[str, str] = {}
        self._unread: list[Finding] = []

    def report(self, finding: Finding) -> None:
        """The first report stands. A later one can only add what a fresh twin showed."""
        key = _subject(finding)
        first = self._findings.get(key)
        if first is None and len(self._findings) < _MAX_FINDINGS:
            self._findings[key] = finding
            if finding.signal not in self._warn_only:
                self._unread.append(finding)
        elif first and first.fresh_twin is None and finding.fresh_twin is not None:
            self._findings[key] = replace(
                first,
                fresh_twin=finding.fresh_twin,
                cache_damaged=finding.cache_damaged,
                message=f"{first.message} Later, {finding.message}",
            )

    def note(self, text: str, topic: str | None = None) -> None:
        """A later note on the same topic replaces the earlier one."""
        if (topic or text) in self._notes or len(self._notes) < _MAX_NOTES:
            self._notes[topic or text] = text
        else:
            self._notes["overflow"] = f"Only the first {_MAX_NOTES} notes are shown."

    def about(self, signal: Signal, source: str | None = None) -> list[Finding]:
        return [f for f in self._findings.values() if f.signal is signal and f.source == source]

    def withdraw(self, finding: Finding) -> None:
        del self._findings[_subject(finding)]

    def take_unread(self) -> list[Finding]:
        unread, self._unread = self._unread, []
        return unread

    @property
    def findings(self) -> list[Finding]:
        return [f for f in self._findings.values() if f.signal not in self._warn_only]

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes.values())
        for signal in dict.fromkeys(self._warn_only):
            warnings = [f for f in self._findings.values() if f.signal is signal]
            notes += [f"Warning only ({signal}): {f.message}" for f in warnings[:_MAX_WARNINGS_PER_SIGNAL]]
            if (more := len(warnings) - _MAX_WARNINGS_PER_SIGNAL) > 0:
                notes.append(f"Warning only ({signal}): and {more} more.")
        return notes


def _subject(finding: Finding) -> tuple[object, ...]:
    # That the engine died, or that a probe failed, is news even where its symptoms were reported first.
    direct = finding.evidence if finding.evidence in (Evidence.ENGINE, Evidence.PROBE) else None
    return finding.signal, finding.prompt_type, finding.source, direct
