"""Sentinels' text against their baseline's: by logprobs where there are any, and else by whether it is the same."""

from collections import defaultdict
from dataclasses import dataclass

from alh.analysis.finding_log import FindingLog
from alh.analysis.sentinels.loads import QUIET, UNKNOWN_LOAD
from alh.analysis.sentinels.readings import Answer, Reading
from alh.analysis.sentinels.rounding import UNMEASURED_NATS, Repeats, Rounding
from alh.analysis.sentinels.track import Track
from alh.model.token_trace import divergence
from alh.model.verdict import Evidence, Shape, Signal

_LEAST_WRONG = 3
_MOVED_SHARE = 0.25
_CHANGED_SHARE = 0.75  # rounding forks up to a quarter of short answers


@dataclass(frozen=True)
class _Wrong:
    """What is wrong with one reading."""

    reading: Reading
    answers: int
    symptom: str
    since_s: float

    @property
    def share(self) -> float:
        return self.answers / len(self.reading.answers)


class Texts:
    def __init__(self, finding_log: FindingLog) -> None:
        self.limit_nats: float | None = None  # what the last reading's logprobs were held to
        self.were_compared = False  # without logprobs, on a server that repeats itself
        self._finding_log = finding_log
        self._rounding = Rounding()
        self._repeats: defaultdict[int, Repeats] = defaultdict(Repeats)
        self._round = 0
        self._wrong: dict[str, _Wrong] = {}
        self._confirmed: set[str] = set()
        self._fresh: dict[str, Reading] = {}  # the twins of types whose baseline is itself wrong
        self._twins: dict[str, float] = {}  # the share of the twin's answers that were wrong too

    def measure(self, track: Track, reading: Reading, prompt: int, answer: Answer) -> None:
        """Learns the server's noise from an answer that is to join `reading`."""
        if reading.sweep > self._round:
            self._round = reading.sweep
            for repeats in self._repeats.values():
                repeats.end_round()
        if not (earlier := [r for r in (*track.baseline, *track.recent) if prompt in r.answers]):
            return
        # The quiet after a soak's traffic must not excuse what that traffic has done.
        is_telling = reading.load != QUIET or not reading.sweep
        if is_telling and (moved := divergence(earlier[0].answers[prompt].trace, answer.trace)):
            self._rounding.add(reading.load, moved.drift_nats)
        if is_telling and earlier[-1].load == reading.load and answer.text_crc is not None:
            self._repeats[reading.load].add(answer.text_crc == earlier[-1].answers[prompt].text_crc)

    def judge(self, name: str, track: Track, now_s: float) -> None:
        """Alerts on a quiet server at once, and under load on the second reading running."""
        reading, before = track.recent[-1], self._wrong.pop(name, None)
        if fresh := self._fresh.get(name):
            if 2 * self._differing(fresh, reading) < _LEAST_WRONG:
                del self._fresh[name]
                self._finding_log.resolve((Signal.OUTPUT, name, None, None), now_s)
                track.begin_again()
            return
        answers, symptom = self._examine(track, reading, track.recent[-2] if len(track.recent) > 1 else None)
        if symptom:
            self._wrong[name] = _Wrong(reading, answers, symptom, before.since_s if before else reading.at_s)
            if before or reading.quiet:
                self._confirmed.add(name)
                self._report(name, now_s)
        elif 2 * answers < _LEAST_WRONG:
            self._confirmed.discard(name)
            self._twins.pop(name, None)
            finding = self._finding_log.get(key := (Signal.OUTPUT, name, None, None))
            if finding and finding.evidence is Evidence.SENTINELS:
                self._finding_log.resolve(key, now_s)

    def judge_twin(self, name: str, track: Track, twin: Reading, now_s: float) -> None:
        if twin.sweep and name in self._wrong:
            self._twins[name] = self._examine(track, twin, None)[0] / len(twin.answers)
            if name in self._confirmed:
                self._report(name, now_s)
        elif not twin.sweep:
            self._judge_baseline(name, track, twin, now_s)

    def wants_twins(self) -> list[str]:
        return [name for name in self._wrong if name not in self._twins]

    def finish(self) -> None:
        repeats = self._repeats.values()
        if self.limit_nats is None and any(each.bad_rounds > each.good_rounds for each in repeats):
            self._finding_log.note(
                "The server gives no logprobs and does not repeat its sentinels' text under load, so a change "
                "in it is not judged there."
            )

    def _examine(self, track: Track, reading: Reading, previous: Reading | None) -> tuple[int, str | None]:
        """How many answers are wrong, and in what way if that is enough to count."""
        limit, first = self._rounding.limit_nats(reading.load), track.baseline[0].answers
        moved = traced = changed = looped = well_formed = 0
        for prompt, answer in reading.answers.items():
            last = previous.answers.get(prompt) if previous else None
            if (is_moved := _has_moved(first[prompt], answer, last, limit, reading.quiet)) is not None:
                traced, moved = traced + 1, moved + is_moved
            elif answer.text_crc not in {
                old.answers[prompt].text_crc for old in track.baseline if prompt in old.answers
            }:
                is_steady = last is not None and last.text_crc == answer.text_crc
                changed += is_steady or reading.load != UNKNOWN_LOAD
            if not first[prompt].is_degenerate:
                # The baseline's own text is no new loop, though a stored baseline may lack the flag.
                is_new = answer.text_crc is None or answer.text_crc != first[prompt].text_crc
                well_formed, looped = well_formed + 1, looped + (answer.is_degenerate and is_new)
        is_repeatable = self._is_repeatable(reading.load) and len(reading.answers) >= _LEAST_WRONG
        self.were_compared |= is_repeatable
        if traced >= _LEAST_WRONG:
            self.limit_nats = limit
        if looped >= max(_LEAST_WRONG, _CHANGED_SHARE * well_formed):
            return looped, "went blank or into a loop"
        if moved >= max(_LEAST_WRONG, _MOVED_SHARE * traced):
            return (
                moved,
                f"forked at a wide margin, or moved their logprobs, by over the {limit:.1f} nats of rounding",
            )
        if is_repeatable and changed >= max(_LEAST_WRONG, _CHANGED_SHARE * len(reading.answers)):
            return changed, "changed their text, on a server that otherwise repeats itself"
        return max(looped, moved, changed * is_repeatable), None

    def _is_repeatable(self, load: int) -> bool:
        """A soak has one quiet round before its last, the baseline."""
        repeats = self._repeats[load]
        return repeats.good_rounds >= max(1 if load == QUIET else 2, repeats.bad_rounds + 1)

    def _judge_baseline(self, name: str, track: Track, twin: Reading, now_s: float) -> None:
        wrong = self._differing(twin, track.baseline[0])
        if wrong >= max(_LEAST_WRONG, 2 * _MOVED_SHARE * len(twin.answers)):
            self._fresh[name] = twin
            message = (
                f"{name}: {wrong} of {len(twin.answers)} greedy sentinels differ from a fresh cache's by more "
                "than rounding, from the start, so the cached prefix is damaged."
            )
            self._alert(name, now_s, message, wrong / len(twin.answers), 0.0, 0.0, True)

    def _differing(self, twin: Reading, reading: Reading) -> int:
        """A twin's prefix is computed anew, with a rounding of its own that nothing has measured."""
        limit = max(self._rounding.limit_nats(twin.load), UNMEASURED_NATS)
        pairs = (
            divergence(fresh.trace, reading.answers[at].trace)
            for at, fresh in twin.answers.items()
            if at in reading.answers
        )
        return sum(moved is not None and moved.is_damage(limit) for moved in pairs)

    def _report(self, name: str, now_s: float) -> None:
        wrong, twin = self._wrong[name], self._twins.get(name)
        is_damaged = True if twin is not None and twin <= wrong.share / 3 else None
        cause = "."
        if twin is not None:
            cause = (
                "; a fresh cache mends them, so the cached prefix is damaged."
                if is_damaged
                else "; a fresh cache does not mend them."
            )
        message = (
            f"{name}: {wrong.answers} of {len(wrong.reading.answers)} greedy sentinels {wrong.symptom}{cause}"
        )
        self._alert(name, now_s, message, wrong.share, wrong.since_s, twin, is_damaged)

    def _alert(
        self,
        name: str,
        now_s: float,
        message: str,
        share: float,
        onset_s: float,
        twin: float | None,
        damaged: bool | None,
    ) -> None:
        self._finding_log.alert(
            Signal.OUTPUT, now_s, message, Evidence.SENTINELS, shape=Shape.STEP if onset_s else Shape.LEVEL,
            prompt_type=name, baseline=0.0, current=share, onset_s=onset_s, fresh_twin=twin, cache_damaged=damaged,
        )  # fmt: skip


def _has_moved(first: Answer, answer: Answer, last: Answer | None, limit: float, quiet: bool) -> bool | None:
    """None without logprobs. Rounding falls another way in each batch, whereas damage stays as it was."""
    if (moved := divergence(first.trace, answer.trace)) is None:
        return None
    # One text may be cut into tokens in two ways, where a character takes several.
    if moved.is_damage(limit) and (answer.text_crc != first.text_crc or moved.common_share == 1):
        return True
    if moved.drift_nats <= limit:
        return False
    since_last = divergence(last.trace, answer.trace) if last else None
    return quiet or since_last is None or since_last.drift_nats < moved.drift_nats / 2
