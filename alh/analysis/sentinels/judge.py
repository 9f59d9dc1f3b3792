"""Judges sentinels against their own baseline, and asks fresh twins whether the cache is to blame."""

import math
from collections.abc import Sequence

from alh.analysis.finding_log import FindingLog
from alh.analysis.sentinels.loads import Loads
from alh.analysis.sentinels.noise import Noise
from alh.analysis.sentinels.readings import Answer, Comparison, Reading, compare, up_to_fork
from alh.analysis.sentinels.texts import Texts
from alh.analysis.sentinels.track import Track
from alh.analysis.stats import alpha
from alh.analysis.windows.table import MAX_KEYS
from alh.model.policy import Policy
from alh.model.verdict import Evidence, SentinelLevels, Shape, Signal

_SUSPICION = 0.01  # the chance below which a fall is worth a twin
_TWIN_PATIENCE_SWEEPS = 3
_LEAST_LEVEL_LOSS = 0.1
_GROSS_LOSS = 0.4
_STEP_LOSS = 0.15
_SHARP_ENOUGH = 1.15  # times the minimum effect, below which no bound goes
_USUAL_DEVIATION, _USUAL_DEVIATION_OF_ANOTHER_TEXT = 0.08, 0.2


class SentinelJudge:
    def __init__(self, policy: Policy, finding_log: FindingLog) -> None:
        self.loads = Loads()
        self.were_sent = False
        self.judges_acceptance = True
        self._policy = policy
        self._min_effect = policy.minimum_effect.acceptance_length
        self._finding_log = finding_log
        self._types: dict[str, Track] = {}
        self._noise: dict[tuple[bool, int], Noise] = {}  # by whether the text was the same, and by load
        self.texts = Texts(finding_log)
        self._sweep = self._looks = 0

    def add(self, name: str, is_twin: bool, sweep: int, prompt: int, answer: Answer, now_s: float) -> None:
        if name not in self._types and sweep == 0 and len(self._types) < MAX_KEYS:
            self._types[name] = Track()
        if (track := self._types.get(name)) is None:
            return
        if sweep > self._sweep:
            self._sweep = sweep
            self._judge_overdue(now_s, sweep - _TWIN_PATIENCE_SWEEPS)
        new = Reading(sweep, now_s, self.loads.level(name))
        if not is_twin:
            self.texts.measure(track, new, prompt, answer)
        # A recovery from a bad start is a rise, which must not pass for noise.
        if not is_twin and not track.began_damaged:
            self._measure_noise(track, new.load, prompt, answer)
        if sweep == 0 and not is_twin:
            track.add_to_baseline(prompt, answer, new)
        elif reading := track.completed_by(prompt, answer, is_twin, new):
            (self._take_twin if is_twin else self._take_reading)(name, track, reading, now_s)

    def finish(self, now_s: float) -> None:
        self._judge_overdue(now_s, self._sweep)
        self.texts.finish()

    def wants_twins(self) -> list[str]:
        """The worst first, since the budget may not reach them all."""
        waiting = [(-track.loss, name) for name, track in self._types.items() if track.wants_twin]
        fallen = [name for _, name in sorted(waiting)] if self.judges_acceptance else []
        return list(dict.fromkeys([*self.texts.wants_twins(), *fallen]))

    def wants_readings(self) -> list[str]:
        """Those whose bound is still wide, or whose fall is still in doubt."""
        return [
            name
            for name, track in self._types.items()
            if self.judges_acceptance
            and track.wants_quiet_reading
            and not self._finding_log.get((Signal.ACCEPTANCE_LENGTH, name, None, None))
            and (bound := self.ruled_out(name, 0.0))
            and (bound > _SHARP_ENOUGH * self._min_effect or track.loss >= self._min_effect)
        ]

    @property
    def names(self) -> list[str]:
        """The types that have a baseline."""
        return list(self._types)

    @property
    def hot_names(self) -> list[str]:
        """Those whose baseline was read twice, as a soak does for its workload's hot types."""
        return [name for name, track in self._types.items() if len(track.baseline) > 1]

    @property
    def compared_names(self) -> list[str]:
        """Those that also have a later reading."""
        return [name for name, track in self._types.items() if track.recent]

    @property
    def were_compared(self) -> bool:
        return any(track.latest for track in self._types.values())

    def lengths(self, name: str) -> tuple[float | None, float | None]:
        track = self._types.get(name)
        return track.lengths if track and self.judges_acceptance else (None, None)

    def levels(self) -> dict[str, SentinelLevels]:
        tracks = self._types.items() if self.judges_acceptance else ()
        return {name: SentinelLevels(*track.lengths, track.twin_length) for name, track in tracks}

    def ruled_out(self, name: str, since_s: float) -> float | None:
        """The loss that this type's last sweep would have shown, if there was one after `since_s`."""
        track = self._types.get(name)
        if not track or not track.latest or track.recent[-1].at_s < since_s:
            return None
        # A loss that just reaches the limit is caught half the time; the noise's own reach makes it nine in ten.
        fall = min(
            sum(self._least_fall(seen, count, len(track.baseline), chance) for chance in (self._chance, 0.45))
            for count in range(1, len(track.recent) + 1)
            if (seen := compare(track.baseline, track.recent[-count:]))
        )
        return max(self._min_effect, -math.expm1(-fall))

    @property
    def _chance(self) -> float:
        return alpha.at_scan(self._policy, alpha.SENTINELS, self._looks)

    def _measure_noise(self, track: Track, load: int, prompt: int, answer: Answer) -> None:
        """A batch's rounding costs more drafts than it gains, so a rise back from the last reading counts too."""
        first = next((r.answers[prompt] for r in track.baseline if prompt in r.answers), None)
        if not (first and first.steps and answer.steps):
            return
        answer, _ = up_to_fork(answer, first)
        lowest = first.log_length
        previous = track.recent[-1] if track.recent and not track.explained else None
        if previous and previous.load == load and (last := previous.answers.get(prompt)) and last.steps:
            last, _ = up_to_fork(last, first)
            lowest = min(lowest, last.log_length) if last.text_crc == answer.text_crc else lowest
        # A difference of two readings has twice the variance of one.
        deviation = (answer.log_length - lowest) / math.sqrt(2)
        self._noise_at(answer.text_crc == first.text_crc, load).add(deviation)

    def _noise_at(self, same_text: bool, load: int) -> Noise:
        usual = _USUAL_DEVIATION if same_text else _USUAL_DEVIATION_OF_ANOTHER_TEXT
        return self._noise.setdefault((same_text, load), Noise(usual))

    def _least_fall(self, seen: Comparison, readings: int, references: int, chance: float) -> float:
        """A lower load is no noisier than a higher one, so it may borrow what was measured there."""
        own = self._noise_at(seen.same_text, seen.load)
        higher = [n for (same, load), n in self._noise.items() if same == seen.same_text and load > seen.load]
        noises = [own, own.joined(higher)] if higher else [own]
        return (
            min(n.least_fall(seen.prompts, readings, references, chance) for n in noises) / seen.common_share
        )

    def _fell(self, track: Track, references: Sequence[Reading], chance: float, excused: float = 0.0) -> bool:
        """Whether the last reading, or the last few together, are below the references beyond doubt."""
        for count in range(1, len(track.recent) + 1):
            seen = compare(references, track.recent[-count:])
            large = seen and seen.loss - excused >= self._min_effect
            if (
                seen
                and large
                and seen.fall - excused > self._least_fall(seen, count, len(references), chance)
            ):
                return True
        return False

    def _common_loss(self, track: Track) -> float:
        """What the least affected types lost in the same sweep. Under load, the load may have caused that."""
        last = track.recent[-1]
        losses = sorted(k.loss for k in self._types.values() if k.recent and k.recent[-1].sweep == last.sweep)
        return 0.0 if last.quiet else min(max(losses[len(losses) // 4], 0.0), _GROSS_LOSS)

    def _take_reading(self, name: str, track: Track, reading: Reading, now_s: float) -> None:
        self._looks += 1
        track.add_reading(reading)
        self.texts.judge(name, track, now_s)
        if not self.judges_acceptance or not (seen := track.latest):
            return
        track.take_loss(seen.loss)
        self._resolve(name, track, now_s)
        if seen.loss < self._min_effect / 4:
            track.well_at_s, track.last_drop = now_s, 0.0
        if seen.loss < self._min_effect or not self._fell(track, track.baseline, _SUSPICION):
            track.fell_in_sweep, track.well_twins = None, 0
        elif track.fell_in_sweep is None:
            track.fell_in_sweep = reading.sweep
        else:
            self._judge_fall(name, track, now_s, patient=True)

    def _resolve(self, name: str, track: Track, now_s: float) -> None:
        key = (Signal.ACCEPTANCE_LENGTH, name, None, None)
        finding = self._finding_log.get(key)
        if finding is None:
            track.explained = False
        elif self._finding_log.resolves and (finding.evidence is Evidence.SENTINELS or finding.fresh_twin):
            lost = 1 - (finding.current or 0) / (finding.baseline or 1)
            # A level finding is about the baseline itself, which a recovery has to beat.
            if track.loss + lost * (finding.shape is Shape.LEVEL) < lost / 3:
                self._finding_log.resolve(key, now_s)
                track.recover()

    def _take_twin(self, name: str, track: Track, twin: Reading, now_s: float) -> None:
        track.add_twin(twin)
        self.texts.judge_twin(name, track, twin, now_s)
        if self.judges_acceptance and twin.sweep == 0:
            self._judge_level(name, track, twin, now_s)
        elif self.judges_acceptance and track.fell_in_sweep is not None:
            self._judge_fall(name, track, now_s, patient=True)

    def _judge_overdue(self, now_s: float, fell_by_sweep: int) -> None:
        for name, track in self._types.items():
            if (
                self.judges_acceptance
                and track.fell_in_sweep is not None
                and track.fell_in_sweep <= fell_by_sweep
            ):
                self._judge_fall(name, track, now_s, patient=False)

    def _judge_fall(self, name: str, track: Track, now_s: float, patient: bool) -> None:
        seen = track.latest
        if track.explained or not seen:
            return
        twin = track.twin if track.twin and track.twin.sweep >= (track.fell_in_sweep or 0) else None
        fresh = compare(track.baseline, [twin]) if twin else None
        # One twin may have met a lull; two that are well show that the load is not to blame.
        excused = 0.0 if track.well_twins >= 2 else self._common_loss(track)
        moved = f"{name}: the sentinels' acceptance length fell from {seen.before:.2f} to {seen.after:.2f}"
        if twin is None or fresh is None:
            if not patient and self._fell(track, track.baseline, self._chance, excused):
                self._report(name, track, seen, now_s, f"{moved}; no fresh twin has tested the cache yet.")
            return
        twin_length = seen.before * (1 - fresh.loss)  # on the same prompts as the other two figures
        if fresh.loss <= track.loss_beside_twin / 2:
            if self._fell(track, [*track.baseline, twin], self._chance, excused):
                message = f"{moved}; a fresh cache gives {twin_length:.2f}, so the cached prefix is damaged."
                self._report(name, track, seen, now_s, message, twin_length, damaged=True)
        elif (track.recent[-1].quiet or not patient) and self._fell(
            track, track.baseline, self._chance, excused
        ):
            damaged, blame = self._blame_beside(track, fresh)
            message = f"{moved}; a fresh cache gives {twin_length:.2f}, {blame}."
            if track.recent[-1].quiet or seen.loss >= _GROSS_LOSS:
                self._report(name, track, seen, now_s, message, twin_length, damaged)

    def _blame_beside(self, track: Track, fresh: Comparison) -> tuple[bool | None, str]:
        """Of a twin that fell too. One reading clears the cache only where noise could not have made it fall."""
        noise = self._least_fall(fresh, 1, len(track.baseline), self._chance)
        if fresh.fall <= noise or fresh.loss < 2 * self._min_effect:
            return None, "which is too close to tell whether the cache is the cause"
        if fresh.loss > 0.8 * track.loss_beside_twin:
            return False, "so the cache is not the cause"
        return None, "so the cache is not the whole cause"

    def _judge_level(self, name: str, track: Track, twin: Reading, now_s: float) -> None:
        # Only a twin's first prompt finds the cache empty; the others hit what that one left.
        first = Reading(0, twin.at_s, twin.load, dict(list(twin.answers.items())[:1]))
        for fresh, least_loss in ((twin, _LEAST_LEVEL_LOSS), (first, _GROSS_LOSS)):
            seen = compare([fresh], track.baseline[-1:])
            if not seen or seen.loss < least_loss or track.explained:
                continue
            if seen.fall > self._least_fall(seen, 1, 1, self._chance) or (seen.same_text and fresh is first):
                message = (
                    f"{name}: acceptance length is {seen.after:.2f} on the cached prefix from the start; "
                    f"a fresh cache gives {seen.before:.2f}, so drafting from the cache is broken."
                )
                self._report(name, track, seen, now_s, message, seen.before, damaged=True, is_level=True)
                track.began_damaged = True

    def _report(
        self,
        name: str,
        track: Track,
        seen: Comparison,
        now_s: float,
        message: str,
        twin_length: float | None = None,
        damaged: bool | None = None,
        is_level: bool = False,
    ) -> None:
        track.explained = twin_length is not None
        is_step = seen.loss >= _STEP_LOSS and track.last_drop >= 0.8 * seen.loss
        shape = Shape.LEVEL if is_level else Shape.STEP if is_step else Shape.DRIFT
        rate = interval = None
        if shape is Shape.DRIFT:
            hours = max(track.recent[-1].at_s - track.well_at_s, 1.0) / 3600
            rate = (seen.after - seen.before) / hours
            reach = seen.before * self._least_fall(seen, 1, len(track.baseline), 0.15) / hours  # 1.96 sd
            interval = (rate - reach, rate + reach)
        self._finding_log.alert(
            Signal.ACCEPTANCE_LENGTH, now_s, message, Evidence.SENTINELS, shape=shape, prompt_type=name,
            baseline=seen.before, current=seen.after, onset_s=0.0 if is_level else track.well_at_s,
            rate_per_hour=rate, rate_interval=interval, fresh_twin=twin_length, cache_damaged=damaged,
        )  # fmt: skip
