"""Fuzzes one server until its time is up or a fault is confirmed. One cause would otherwise give many reports."""

import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from random import Random

import numpy as np

from alh.analysis.stats.failures import at_least
from alh.canary import MODEL_NAME
from alh.canary.oracle import OWN_MISS_RATE, OWN_TIE_RATE, recited_records
from alh.fuzz.bench import Bench
from alh.fuzz.cases import MOVES_LOGITS, Case, Feature
from alh.fuzz.confirm import Fault, Inquiry
from alh.fuzz.oracles import ERRORS, HITS, LIVENESS, STEPS, TEXT, Violation
from alh.fuzz.schedules import Schedules

_REFUSED = (400, 404, 405, 413, 415, 422, 501)
_KEPT_WAVES = 250
_LEAST_STRAYS = 3
_RECORD_WORDS = 4  # past an answer's end, so that the record that it ends in is known
_CHANCE = 1e-4  # that the model's own misses come so often; it is tested at each miss
_MOST_DOUBTS = 30  # on another model than the canary, each of which costs a request
_LEAST_STALL_S, _STALL_TIMES_USUAL = 5.0, 10


class Hunt:
    def __init__(self, bench: Bench, seed: int, left_out: Collection[Feature]) -> None:
        self.fault: Fault | None = None
        self.left_out = dict.fromkeys(left_out, "--without names it")
        self.strays: Counter[str] = Counter()  # violations that did not recur, by oracle
        self.own_misses: Counter[str] = Counter()
        self.ties: Counter[str] = Counter()  # greedy misses that did not repeat alone
        self.sent = self.failed = self.pairs = 0
        self.traffic_s = 0.0
        self.player = bench.player(is_fresh=False)
        self._bench = bench
        self._seed = seed
        self._missed_records: set[str] = set()
        self._waves: deque[Sequence[Case]] = deque(maxlen=_KEPT_WAVES)

    async def run(self, duration_s: float, shrink_s: float) -> None:
        bench = self._bench
        inquiry = await self._try_features()
        schedules = Schedules(bench.subject, set(Feature) - set(self.left_out), self._seed)
        while not inquiry and self.traffic_s < duration_s:
            inquiry = await self._examine(await self._play(schedules.wave()))
            self.pairs = len(schedules.tried)
        if inquiry and self.fault:
            bench.say(f"shrinking {len(self.fault.cases):,} requests that show it")
            await inquiry.shrink(shrink_s)

    async def _try_features(self) -> Inquiry | None:
        """Each alone. One that the server refuses is left out."""
        bench, rng = self._bench, Random(f"{self._seed}/features")
        if not bench.subject.is_canary:
            self.left_out.setdefault(Feature.TOKEN_IDS, "alh knows only the canary's tokenizer")
        if not bench.subject.adapters:
            self.left_out.setdefault(Feature.LORA, "the server lists no adapter")
        if not bench.subject.reset_route:
            self.left_out.setdefault(Feature.RESET, "the engine has no route for it")
        if not bench.target.launches:
            self.left_out.setdefault(Feature.RESET, "alh resets only an engine that it launched")
        prefix = bench.subject.prefix(rng.getrandbits(32), 40)
        # Salts come first, since replays need them.
        for feature in sorted(
            set(Feature) - set(self.left_out) | {Feature.SALT}, key=lambda f: (f != Feature.SALT, f)
        ):
            violations = await self._play([Case(prefix.write(rng, 12), 16, frozenset({feature}))])
            has_hung = any(found.oracle == LIVENESS for found in violations)
            if not has_hung and (reply := self.player.replies[-1]).status in _REFUSED:
                problem = bench.fit.server.transport.endpoint.printable(reply.error or "")
                self.left_out.setdefault(feature, f"the server refuses it ({problem})")
                self._waves.pop()
                self.sent, self.failed = self.sent - 1, self.failed - len(violations)
                continue
            bench.facts["takes_salts"] |= feature is Feature.SALT
            if inquiry := await self._examine(violations):
                return inquiry
        return None

    async def _play(self, wave: Sequence[Case]) -> list[Violation]:
        self._waves.append(wave)
        started_at = time.monotonic()
        violations = await self._bench.play(self.player, wave)
        self.traffic_s += time.monotonic() - started_at
        self.sent += self.player.played
        self.failed += sum(found.oracle == ERRORS for found in violations)
        return violations

    async def _examine(self, violations: Sequence[Violation]) -> Inquiry | None:
        """The inquiry that found a fault, if one does."""
        bench, wave = self._bench, self._waves[-1]
        history = [case for earlier in self._waves for case in earlier] if violations else []
        replayed: set[str] = set()
        for found in violations:
            case = None if found.index is None else wave[found.index]
            if found.oracle in replayed or (
                case and case.text in bench.doubted and found.oracle in (TEXT, STEPS)
            ):
                continue
            index = None if found.index is None else len(history) - len(wave) + found.index
            inquiry = Inquiry(bench, history, replace(found, index=index))
            if await self._is_fault(inquiry, case, replayed):
                self.fault = inquiry.fault
                return inquiry
        return None

    async def _is_fault(self, inquiry: Inquiry, case: Case | None, replayed: set[str]) -> bool:
        bench, oracle = self._bench, inquiry.fault.violation.oracle
        is_canary = bench.subject.is_canary
        is_hopeless = (
            oracle == TEXT and not is_canary and self.own_misses[TEXT] >= _MOST_DOUBTS + self.sent // 20
        )
        if case and (is_hopeless or await inquiry.is_models_own()):
            self.own_misses[oracle] += self._is_new_miss(case)
            if not (is_canary and self._is_too_often(oracle)):
                bench.doubted.add(case.text)
                return False
        elif case and is_canary and oracle in (TEXT, STEPS) and self._excuses(oracle, case):
            return False
        bench.say(f"the {oracle} oracle failed after {self.sent:,} requests; replaying the schedule")
        replayed.add(oracle)
        # A hang need not be waited out in full each time.
        usual_stall_s = bench.facts["stall_s"]
        brief_s = max(_LEAST_STALL_S, _STALL_TIMES_USUAL * self.player.longest_silence_s)
        bench.facts["stall_s"] = min(usual_stall_s, brief_s) if oracle == LIVENESS else usual_stall_s
        self.fault = inquiry.fault  # it stands if the server is lost meanwhile
        if await inquiry.confirm():
            return True
        self.fault, bench.facts["stall_s"] = None, usual_stall_s
        self.strays[oracle] += 1
        return self.strays[oracle] >= _LEAST_STRAYS and (
            oracle not in (TEXT, STEPS, HITS) or self._is_too_often(oracle)
        )

    def _excuses(self, oracle: str, case: Case) -> bool:
        """A miss that does not repeat alone. Sampling or rounding may turn a near tie, alike at each replay."""
        if case.features & MOVES_LOGITS:
            self.own_misses[oracle] += self._is_new_miss(case)
            return not self._is_too_often(oracle)
        if self._bench.subject.model == MODEL_NAME:  # it has shown none on any engine
            return False
        self.ties[oracle] += self._is_new_miss(case)
        return not _exceeds(self.ties[oracle], self.player.judged[oracle], OWN_TIE_RATE)

    def _is_new_miss(self, case: Case) -> bool:
        """One hard record in a hot prefix is missed again and again, so answers that share a record count once."""
        answer = "".join(case.text.answer[: case.max_tokens + _RECORD_WORDS])
        records = recited_records(answer).split() if self._bench.subject.is_canary else []
        if is_new := self._missed_records.isdisjoint(records):
            self._missed_records.update(records)
        return is_new

    def _is_too_often(self, oracle: str) -> bool:
        misses = self.own_misses[oracle] + self.strays[oracle]
        return misses >= _LEAST_STRAYS and _exceeds(misses, self.player.judged[oracle], OWN_MISS_RATE)


def _exceeds(misses: int, trials: int, rate: float) -> bool:
    return bool(at_least(np.array(misses), np.array(max(trials, misses)), rate) < _CHANCE)
