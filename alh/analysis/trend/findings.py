"""Puts what a trend finds into words, logs it, and says what its recovery must look like."""

from functools import partial

from alh.analysis.finding_log import FindingLog
from alh.analysis.stats.measures import Measure
from alh.analysis.trend.change import Change
from alh.analysis.trend.collapse import Collapse
from alh.analysis.trend.load_effects import Peaks
from alh.analysis.trend.recovery import Recovery
from alh.analysis.trend.scan import Scan
from alh.analysis.wording import some_of
from alh.durations import format_duration
from alh.model.records import ALL_TRAFFIC
from alh.model.verdict import Evidence


class TrendFindings:
    def __init__(
        self, measure: Measure, finding_log: FindingLog, recovery: Recovery, source: str | None
    ) -> None:
        self.measure = measure
        self._finding_log = finding_log
        self._recovery = recovery
        self._source = source
        evidence = Evidence.TRAFFIC if source is None else Evidence.METRICS
        self._alert = partial(finding_log.alert, measure.signal, evidence=evidence, source=source)
        self._everything = "All traffic" if source is None else source or "The engine"

    @property
    def reported(self) -> set[str | None]:
        """The types with an open finding; None stands for a group, or for the engine."""
        return {f.prompt_type for f in self._finding_log.about(self.measure.signal, self._source or None)}

    def subject(self, scan: Scan, row: int) -> str:
        members = scan.members(row)
        if self._source is None and row >= 0:
            return members[0]
        is_all = len(members) == len(scan.sums.by_volume())
        return self._everything if is_all else f"Some of {some_of(sorted(members))}"

    def change(self, scan: Scan, row: int, change: Change, now_s: float, load: float) -> None:
        follows_volume = scan.follows_volume(row)
        volume = " Busier types lose more." if follows_volume else ""
        finding = self._alert(
            now_s,
            f"{self.subject(scan, row)}: {change.describe(self.measure)}{self.measure.caveat}{volume}",
            prompt_type=scan.name(row),
            shape=change.shape,
            baseline=change.baseline,
            current=change.current,
            onset_s=change.onset_s,
            rate_per_hour=change.rate_per_hour,
            rate_interval=change.rate_interval,
            follows_volume=follows_volume,
        )
        if scan.fitted.load_cost[row] < change.loss / 4:
            self._recovery.expect(finding, scan.members(row), 0.0, 0.0)
        else:
            self._recovery.expect(finding, scan.members(row), load, float(scan.fitted.load_curve[row, -1]))

    def collapse(self, collapse: Collapse, now_s: float) -> None:
        name = None if collapse.name == ALL_TRAFFIC else collapse.name
        if name is None and self.reported:
            return
        before, now, since = collapse.baseline, collapse.current, format_duration(collapse.onset_s)
        message = (
            f"{name or self._everything}: {self.measure.show_move(before, now)} in a step at about {since}."
        )
        self._alert(now_s, message, prompt_type=name, baseline=before, current=now, onset_s=collapse.onset_s)

    def peaks(self, scan: Scan, row: int, peaks: Peaks, now_s: float) -> None:
        returns = "It comes back at low load, but no" if peaks.came_back else "No"
        message = (
            f"{self.subject(scan, row)}: {peaks.describe(self.measure)} {returns} healthy server loses so much "
            f"to load.{self.measure.caveat}"
        )
        name, (low, high) = scan.name(row), peaks.values(self.measure)
        finding = self._alert(
            now_s, message, prompt_type=name, baseline=low, current=high, onset_s=peaks.first_s
        )
        self._recovery.expect(finding, scan.members(row), peaks.rate, 0.0)

    def note(self, text: str, topic: str) -> None:
        self._finding_log.note(text, f"{topic} {self.measure.signal} {self._source}")

    def note_dip(self, peaks: Peaks) -> None:
        if self._source is None:
            dip = f"The {self.measure.label} dips by about {peaks.loss:.1%} at peak load"
            self.note(f"{dip} and comes back at low load. That is not drift.", "load")

    def note_prompts(self, scan: Scan) -> None:
        if not (codes := scan.sums.prompts.lasting().tolist()):
            return
        names = [scan.sums.names[code] for code in codes]
        subject = self._everything if names[0] == ALL_TRAFFIC else names[0]
        so = "it has" if self._source is None else "the mix has moved, and has"
        text = f"{subject}: {scan.sums.prompts.describe(codes[0], scan.timeline.start_s)}, so {so} a new baseline."
        others = f" The prompts of {some_of(names[1:])} changed too." if names[1:] else ""
        self._finding_log.note(text + others, f"prompts {self._source}")
