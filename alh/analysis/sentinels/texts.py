"""Sentinels' text. A change counts only on a server that was measured to repeat itself, under load too."""

from alh.analysis.finding_log import FindingLog
from alh.analysis.sentinels.readings import Reading
from alh.model.verdict import Evidence, Finding, Shape, Signal

_REPEATED_SHARE = 0.9
_CHANGED_SHARE = 0.75
_LEAST_CHANGED = 3


class Texts:
    def __init__(self, finding_log: FindingLog) -> None:
        self._finding_log = finding_log
        self._sweep = self._same = self._compared = 0
        self._good_sweeps = self._bad_sweeps = 0

    @property
    def are_repeatable(self) -> bool:
        """In two sweeps at least, so one was under load: a GPU may repeat itself only when it is quiet."""
        return self._good_sweeps >= max(2, self._bad_sweeps + 1)

    def add(self, sweep: int, same_as_last_time: bool) -> None:
        if sweep != self._sweep and self._compared:
            good = self._same >= _REPEATED_SHARE * self._compared
            self._good_sweeps += good
            self._bad_sweeps += not good
            self._same = self._compared = 0
        self._sweep = sweep
        self._same += same_as_last_time
        self._compared += 1

    def judge(self, name: str, baseline: list[Reading], recent: list[Reading], now_s: float) -> None:
        """Alerts when most of a type's texts have changed, twice running or on a quiet server."""
        last = recent[-1]
        readings = [last] if last.quiet else recent[-2:]
        changed = sum(
            {r.answers[prompt].text_crc for r in readings}.isdisjoint(
                b.answers[prompt].text_crc for b in baseline if prompt in b.answers
            )
            for prompt in last.answers
        )
        confirmed = last.quiet or len(readings) == 2
        if (
            confirmed
            and self.are_repeatable
            and changed >= max(_LEAST_CHANGED, _CHANGED_SHARE * len(last.answers))
        ):
            self._finding_log.report(
                Finding(
                    signal=Signal.OUTPUT,
                    prompt_type=name,
                    shape=Shape.STEP,
                    alerted_at_s=now_s,
                    baseline=0.0,
                    current=changed / len(last.answers),
                    message=f"{name}: the text of {changed} of {len(last.answers)} greedy sentinels changed, "
                    "on a server that otherwise repeats itself.",
                    evidence=Evidence.SENTINELS,
                    onset_s=readings[0].at_s,
                )
            )
        elif changed <= (1 - _CHANGED_SHARE) * len(last.answers):
            key = (Signal.OUTPUT, name, None, None)
            if (finding := self._finding_log.get(key)) and finding.evidence is Evidence.SENTINELS:
                self._finding_log.resolve(key, now_s)

    def finish(self) -> None:
        if self._bad_sweeps > self._good_sweeps:
            self._finding_log.note(
                "The server does not repeat its sentinels' text, so a change in it is not judged."
            )
