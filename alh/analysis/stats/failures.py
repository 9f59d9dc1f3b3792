"""Requests that fail, or give the wrong answer. Both are rare events, so the tests are exact binomial tails."""

from functools import partial

import numpy as np
from scipy.special import betainc

from alh.analysis.finding_log import FindingLog
from alh.analysis.stats import alpha
from alh.analysis.stats.measures import failure_rate
from alh.analysis.trend.recovery import Recovery
from alh.analysis.windows.history import History
from alh.analysis.windows.samples import Sample
from alh.analysis.windows.table import ratio
from alh.analysis.windows.ticks import Span, Tick
from alh.durations import format_duration
from alh.model.batch import Bools, Floats
from alh.model.error_kind import UNKNOWN
from alh.model.policy import Policy
from alh.model.verdict import Evidence, Shape, Signal

_TESTS_PER_TICK = 4  # the windows overlap
_MAX_TYPES_TESTED = 16  # when more fail at once, all traffic alerts
_CONCENTRATED = 10  # a type is named when it fails this many times as often as the others
_MOST_WRONG = 0.25  # from the start; the canary gets 99% right
_MESSAGE_CHARACTERS = 200


def at_least(events: Floats, trials: Floats, chance: Floats | float) -> Floats:
    """The binomial probability of so many events or more."""
    tail: Floats = np.where(events > 0, betainc(np.maximum(events, 1), trials - events + 1, chance), 1.0)
    return tail


class Failures:
    """Errors are judged against the policy's limit, wrong answers against the run's own earlier rate."""

    def __init__(
        self, signal: Signal, policy: Policy, finding_log: FindingLog, source: str | None = None
    ) -> None:
        """`source` names the engine, where the counts come from its metrics and not from traffic."""
        self.trials = self.events = 0
        self.example = ""
        self._signal = signal
        self._policy = policy
        self._finding_log = finding_log
        self._history = History(2)
        self._recovery = Recovery(finding_log, self._history, source)
        self._source = source
        self._evidence = Evidence.TRAFFIC if source is None else Evidence.METRICS
        self._alert = partial(finding_log.alert, signal, evidence=self._evidence, source=source)
        self._measure = failure_rate(signal, getattr(policy.minimum_effect, signal))
        self._ticks = 0

    @property
    def last(self) -> str:
        return f" The last: {self.example[:_MESSAGE_CHARACTERS]}" if self.example not in ("", UNKNOWN) else ""

    def add_requests(self, tick: Tick, tried: Bools, failed: Bools) -> None:
        if tried.any():
            self.add(tick, tick.names, tick.by_type(tried), tick.by_type(failed))

    def add(self, span: Span, names: list[str], trials: Floats, events: Floats, rivals: int = 1) -> None:
        """Counts for each of `names`. `rivals` is how many tests like this one share the false-alarm rate."""
        keys = [(name, 0) for name in names]
        self._recovery.add(
            span, Sample(keys, np.array([trials, trials, events, trials, events, events])), self._measure
        )
        self._history.add(span, keys, np.array([trials, events]))
        self._ticks += 1
        self.trials += int(trials.sum())
        self.events += int(events.sum())
        if events.any():
            self._judge(span.end_s, rivals)

    def _judge(self, now_s: float, rivals: int) -> None:
        named = {
            finding.prompt_type
            for finding in self._finding_log.about(self._signal, self._source or None)
            if finding.evidence is self._evidence
        }
        if None in named:
            return
        keys = self._history.table.keys
        cells = self._history.cells() * np.array([name not in named for name, _ in keys])
        # Trials and events from each bin on: for the types that failed most, and last for all together.
        tested = np.argsort(-cells[-1, 1], kind="stable")[
            : min(_MAX_TYPES_TESTED, np.count_nonzero(cells[-1, 1]))
        ]
        counts = np.concatenate([cells[..., tested], cells.sum(axis=2, keepdims=True)], axis=2)
        trials, events = counts[::-1].cumsum(axis=0)[::-1].transpose(1, 0, 2)
        rates = ratio(events, trials)
        earlier = ratio(events[0] - events, trials[0] - trials)
        if self._signal is Signal.ERRORS:
            chances = at_least(events, trials, self._measure.min_effect)
        else:
            # Given all the events, how many fall after the split is binomial (Przyborowski and Wilenski, 1940).
            chances = at_least(events, events[:1], ratio(trials, trials[:1]))
            chances[rates - earlier < self._measure.min_effect] = 1
            chances[0] = at_least(events[0], trials[0], _MOST_WRONG)
        allowed = alpha.at_scan(self._policy, alpha.FAILURES, self._ticks) / _TESTS_PER_TICK / 2 / rivals
        other_trials = trials[:, -1:] - trials
        others = ratio(events[:, -1:] - events + 1, other_trials, 1.0)
        alone = (chances < allowed / len(keys)) & (rates > _CONCENTRATED * others)
        columns = np.flatnonzero(alone.any(axis=0)).tolist() or (
            [-1] if chances[:, -1].min() < allowed else []
        )
        for column in columns:
            # Chances underflow to a tie in a bad outage; then the likeliest start has the highest excess.
            start = int(np.lexsort((-events[:, column] * rates[:, column], chances[:, column]))[0])
            name = None if column < 0 else keys[tested[column]][0]
            self._report(
                name, now_s, start, earlier[start, column], events[start, column], trials[start, column]
            )

    def _report(
        self, name: str | None, now_s: float, start: int, before: float, events: float, trials: float
    ) -> None:
        onset_s = float(self._history.timeline().start_s[start])
        subject = name or ("All traffic" if self._source is None else self._source or "The engine")
        is_error = self._signal is Signal.ERRORS
        is_level = start == 0 or (is_error and before >= events / trials / 2)
        since = (
            f"since {format_duration(onset_s)}, against {before:.1%} before" if start else "from the start"
        )
        outcome = f"requests failed {since}.{self.last}" if is_error else f"answers were wrong {since}."
        self._alert(
            now_s,
            f"{subject}: {events:,.0f} of {trials:,.0f} {outcome}",
            prompt_type=name,
            shape=Shape.LEVEL if is_level else Shape.STEP,
            baseline=before if start else None,
            current=events / trials,
            onset_s=onset_s,
        )
