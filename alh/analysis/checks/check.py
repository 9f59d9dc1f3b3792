"""The one shape of a check. There is one for each signal, and it answers for all evidence of that signal."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from alh.analysis.coverage import unchecked
from alh.analysis.run import Observation, Run
from alh.analysis.trend.trend import Trend
from alh.analysis.windows.presence import Presence
from alh.analysis.windows.ticks import Tick
from alh.durations import format_duration
from alh.model.verdict import Coverage, Evidence, Finding, Signal


class Result(NamedTuple):
    findings: list[Finding]
    coverage: list[Coverage]


class Check(ABC):
    """A finding goes into the run's log as soon as it is sure, so that it pages at once and can resolve."""

    signal: Signal

    def __init__(self, run: Run) -> None:
        self._run = run
        self._policy = run.policy
        self._finding_log = run.finding_log
        self._report = partial(run.finding_log.alert, self.signal)

    def add(self, tick: Tick) -> None:  # noqa: B027
        """Take a stretch of traffic."""

    def take(self, seen: Observation, now_s: float) -> None:  # noqa: B027
        """Take anything else."""

    def finish(self, now_s: float) -> Result:
        coverage = list(self._conclude(now_s))
        return Result([f for f in self._finding_log.findings if f.signal is self.signal], coverage)

    @abstractmethod
    def _conclude(self, now_s: float) -> Iterable[Coverage]:
        """Judge what was still waiting for evidence, and say what was covered. To say nothing is `unchecked`."""

    def _resolve(self, now_s: float, evidence: Evidence, source: str = "", name: str | None = None) -> None:
        key = self.signal, name, source or None, None
        if (finding := self._finding_log.get(key)) and finding.evidence is evidence:
            self._finding_log.resolve(key, now_s)

    def _doubts(self, trend: Trend, presence: Presence, columns: str) -> Iterator[Coverage]:
        """What keeps traffic from a pass: a loss that was not explained, and `columns` that went empty."""
        for name, detail in trend.unexplained.items():
            yield unchecked(self.signal, detail, prompt_type=name)
        for gap in presence.gaps():
            detail = (
                f"From {format_duration(gap.since_s)}, about {gap.requests:,} requests lack the {columns} that "
                "earlier ones had. Check the server's options, and what writes the log."
            )
            yield unchecked(self.signal, detail, prompt_type=gap.prompt_type)

    def _withdraw(self) -> None:
        """Of all that rested on acceptance counts which turned out to be wrong."""
        if self._run.baseline_check:
            self._run.baseline_check.drop(self.signal)
        for finding in self._finding_log.about(self.signal):
            if finding.evidence is not Evidence.ENGINE:
                self._finding_log.withdraw(finding)
                self._finding_log.note(
                    f"Alerts on {self.signal} were withdrawn: they rested on unusable counts."
                )
