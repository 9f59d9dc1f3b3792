"""The one detector behind `soak`, `watch` and `analyze`: records in, findings out. docs/detector.md has the method.

It reads no clock, file or random number, and how the records are batched changes nothing.
"""

import math
from collections.abc import Iterable
from copy import deepcopy

from alh.analysis.baseline import Baseline
from alh.analysis.checks import Checks
from alh.analysis.conclusion import conclude
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.verdict import Finding, Verdict


class Detector:
    def __init__(self, policy: Policy, baseline: Baseline | None = None, *, is_soak: bool = False) -> None:
        """In a soak alh sends the traffic itself. A watch or a log shows only what others sent."""
        self._is_soak = is_soak
        self._policy = policy
        self._baseline = baseline
        self._checks: Checks | None = None
        self._adopted: list[Finding] = []  # until the first record starts the clock

    def feed(self, batch: Batch) -> list[Finding]:
        """Take the next records, and return the alerts that they raise.

        Raises `UsageError` if they show that the run cannot be compared with its baseline.
        """
        if batch.is_empty:
            return []
        if self._checks is None:
            self._checks = Checks(self._policy, self._baseline, batch.first_moment, self._is_soak)
            self.adopt(self._adopted)
        self._checks.feed(batch)
        return self._checks.run.finding_log.take_unread()

    def verdict(self) -> Verdict:
        """The verdict if the run ended here. Asking changes nothing.

        It may hold findings that `feed` has not returned, since at the end nothing waits for more evidence.
        """
        return conclude(
            deepcopy(self._checks) if self._checks else Checks(self._policy, None, math.nan, self._is_soak)
        )

    def wants_twins(self) -> list[str]:
        """The types whose sentinels fell and that await a fresh twin, the worst first."""
        return self._checks.run.sentinels.wants_twins() if self._checks else []

    def wants_readings(self) -> list[str]:
        """The types for which one more quiet reading of the sentinels would narrow what is ruled out."""
        return self._checks.run.sentinels.wants_readings() if self._checks else []

    def open_alerts(self) -> list[Finding]:
        """The alerts that `feed` has raised and that have not resolved. Unlike `verdict`, it costs nothing."""
        return self._checks.run.finding_log.open_alerts if self._checks else list(self._adopted)

    def adopt(self, findings: Iterable[Finding]) -> None:
        """Make these, the alerts from before a restart, the only open ones. None of them is raised again.

        Any other that the records so far raised is withdrawn, and needs fresh evidence to come back.
        """
        if self._checks is None:
            self._adopted = list(findings)
            return
        finding_log = self._checks.run.finding_log
        for finding in finding_log.open_alerts:
            finding_log.withdraw(finding)
        for finding in findings:
            finding_log.adopt(finding)
