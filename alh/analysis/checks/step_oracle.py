"""The step oracle: a canary request that takes more steps than its answer allows has met a damaged drafter.

The model has rare misses of its own, and one hard record in a hot prefix repeats them. So only misses that share no
record are counted, and they are a finding once they come too close together for the model's rate.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from alh.analysis.run import Run
from alh.analysis.stats import alpha
from alh.analysis.stats.failures import at_least
from alh.analysis.windows.tally import Sum
from alh.analysis.windows.ticks import Tick
from alh.canary.oracle import OWN_MISS_RATE, OWN_TIE_RATE
from alh.model.records import RequestRecord, Role, Way
from alh.model.verdict import Evidence, Finding, Shape, Signal

# Another drafter meets the count by chance on a quarter of the requests at most.
_LEAST_EXACT, _EXACT_SHARE = 30, 0.6
_WINDOW_MISSES = 16
_MOST_RECORDS = 4096
_MOST_WAITING = 64

_Key = tuple[str, int | None]  # a prompt's type and id


@dataclass(frozen=True)
class _Miss:
    record: RequestRecord
    at_s: float
    number: int  # how many requests that could have missed came before it


@dataclass(frozen=True)
class _Streak:
    misses: Sequence[_Miss]
    requests: int


class _Misses:
    """A scan over the latest misses, with the false-alarm rate spent as 1/(n(n+1)) over their count."""

    def __init__(self, own_rate: float, false_alarm_rate: float) -> None:
        self._own_rate = own_rate
        self._false_alarm_rate = false_alarm_rate
        self._latest: deque[_Miss] = deque(maxlen=_WINDOW_MISSES)
        self._records: OrderedDict[str, None] = OrderedDict()
        self._count = 0

    def add(self, miss: _Miss) -> _Streak | None:
        """The streak up to this miss that chance explains least, if it does not explain it."""
        records = (miss.record.recited_records or "").split()
        if not records or any(record in self._records for record in records):
            return None
        self._records.update(dict.fromkeys(records))
        while len(self._records) > _MOST_RECORDS:
            self._records.popitem(last=False)
        self._latest.append(miss)
        self._count += 1
        latest = list(self._latest)
        # A streak that starts at a miss was chosen for it, so only the others count. From the plan's start, all do.
        streaks = [_Streak(latest, max(each.number for each in latest) + 1)]
        streaks += [_Streak(latest[start:], _span(latest[start:])) for start in range(len(latest) - 1)]
        chosen = np.arange(len(streaks)) > 0
        counts = np.array([len(streak.misses) for streak in streaks], float) - chosen
        trials = np.fmax([streak.requests for streak in streaks] - chosen.astype(float), counts)
        chances = at_least(counts, trials, self._own_rate)
        allowed = self._false_alarm_rate / (self._count * (self._count + 1) * len(streaks))
        return streaks[int(chances.argmin())] if chances.min() < allowed else None


class StepOracle:
    def __init__(self, run: Run) -> None:
        self._run = run
        false_alarm_rate = run.policy.false_alarm_rate * alpha.STEP_ORACLE
        self._any = _Misses(OWN_MISS_RATE, false_alarm_rate)
        self._from_cache = _Misses(OWN_TIE_RATE, false_alarm_rate)
        self._missed_again: OrderedDict[_Key, RequestRecord] = OrderedDict()  # awaiting the fresh twin
        self._sentinels: set[_Key] = set()
        self._counted = self._exact = self._judged = self._missed = 0
        self._is_canarys_drafter = self._has_answers = False

    def add(self, tick: Tick) -> Iterator[Finding]:
        r = tick.requests
        self._has_answers |= bool((r.answer_correct >= 0).any())
        extra = r.spec_steps - r.allowed_steps
        counted = int(np.isfinite(extra).sum())
        self._recognise_drafter(counted, int((extra == 0).sum()))
        if not self._is_canarys_drafter:
            return
        missed = r[extra > self._excused_steps]
        self._judged += counted
        self._missed += len(missed)
        for record in missed.records():
            if streak := self._any.add(
                _Miss(record, record.observed_at - self._run.origin, record.prompt_id or 0)
            ):
                yield from _findings(streak, tick.end_s, is_from_cache=False)

    def take(self, record: RequestRecord, now_s: float) -> Iterator[Finding]:
        if record.spec_steps is None or record.allowed_steps is None:
            return
        key = record.prompt_type, record.prompt_id
        if record.role is Role.SENTINEL:
            self._sentinels.add(key)
        if record.role is not Role.RECHECK:
            self._recognise_drafter(1, record.spec_steps == record.allowed_steps)
        elif record.way == Way.CACHED and record.misses_steps:
            self._missed_again[key] = record
            if len(self._missed_again) > _MOST_WAITING:
                self._missed_again.popitem(last=False)
        elif record.way == Way.COLD:
            aged = self._missed_again.pop(key, None)
            if aged and not record.misses_steps and self._is_canarys_drafter:
                # Traffic's id is its place in the plan. A sentinel's is not, and each is asked many times.
                number = max(aged.prompt_id or 0, self._judged) + len(self._sentinels)
                if streak := self._from_cache.add(_Miss(aged, now_s, number)):
                    yield from _findings(streak, now_s, is_from_cache=True)

    @property
    def coverage(self) -> str:
        """Sentences for each hot type's entry. None where the prompts determine no answer."""
        if self._judged:
            excused = ", with one step excused since requests were preempted" if self._excused_steps else ""
            return f" The step oracle judged {self._judged:,} requests, and {self._missed:,} missed{excused}."
        if not self._has_answers:
            return ""
        if self._run.tally[Sum.ESTIMATED]:
            reason = "the counts are estimated"
        elif self._counted < _LEAST_EXACT:
            reason = "too few requests have a right answer, a full draft at each step and its count on record"
        else:
            reason = "the drafter is not the canary's, or was never sound"
        return f" The step oracle did not apply: {reason}."

    @property
    def _excused_steps(self) -> int:
        """vLLM may pad the step that resumes a preempted request, and counts it as one that accepted nothing."""
        return int(bool(self._run.fleet.totals.get("preemptions")))

    def _recognise_drafter(self, counted: int, exact: int) -> None:
        self._counted += counted
        self._exact += exact
        self._is_canarys_drafter |= self._exact >= max(_LEAST_EXACT, _EXACT_SHARE * self._counted)


def _span(misses: Sequence[_Miss]) -> int:
    numbers = [miss.number for miss in misses]
    return max(numbers) - min(numbers) + 1


def _findings(streak: _Streak, now_s: float, is_from_cache: bool) -> Iterator[Finding]:
    """One for each type in the streak. Its figures are of that type's requests that missed."""
    misses = streak.misses
    for name in dict.fromkeys(miss.record.prompt_type for miss in misses):
        own = [miss.record for miss in misses if miss.record.prompt_type == name]
        tokens = sum((record.output_tokens or 1) - 1 for record in own)
        allowed = sum(record.allowed_steps or 0 for record in own)
        taken = sum(record.spec_steps or 0 for record in own)
        cause = (
            "Each missed again from the cache and not from a fresh one, so the cached prefix is damaged."
            if is_from_cache
            else f"The canary itself misses {OWN_MISS_RATE:.1%} at most."
        )
        yield Finding(
            signal=Signal.ACCEPTANCE_LENGTH,
            prompt_type=name,
            shape=Shape.DRIFT if is_from_cache else Shape.STEP,
            alerted_at_s=now_s,
            baseline=tokens / max(allowed, 1),
            current=tokens / taken,
            message=f"{name}: {len(misses)} of {streak.requests:,} requests took more steps than their answers allow, "
            f"{len(own)} of them of this type ({taken} steps for {allowed}). {cause}",
            evidence=Evidence.STEP_ORACLE,
            onset_s=min(miss.at_s for miss in misses),
            fresh_twin=tokens / max(allowed, 1) if is_from_cache else None,
            cache_damaged=is_from_cache or None,
        )
