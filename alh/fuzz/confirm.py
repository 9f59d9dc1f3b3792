"""From a violation to a fault: rules out the model's own misses, replays ever more of the history, and shrinks it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from alh.errors import NotReadyError
from alh.fuzz.bench import Bench
from alh.fuzz.cases import MOVES_LOGITS, Case
from alh.fuzz.oracles import ERRORS, LIVENESS, STEPS, TEXT, Violation
from alh.fuzz.player import DRAIN
from alh.fuzz.prompts import Text
from alh.fuzz.shrink import shrink
from alh.model.token_trace import GROSS_NATS
from alh.server.logprobs import trace_of
from alh.server.request import Request
from alh.workload.prompt import Prompt

_SIBLINGS, _LEAST_SIBLINGS = 6, 2
_SHORT_SCHEDULE = 120  # requests; a longer one is replayed only once at a time
_COUNTED_REPLAYS = 5
_CONTROL_WORDS, _CONTROL_TOKENS = 50, 24


@dataclass
class Fault:
    violation: Violation  # its index is into `cases`
    cases: Sequence[Case]
    found_in: int  # requests, before shrinking
    shown: int = 0  # in so many of the `replays` of `cases`
    replays: int = 0
    needs_restart: bool = False  # it outlasts a fresh salt, or the requests that cause it
    only: Text | None = None  # the one prompt whose text is judged


class Inquiry:
    """Into one violation in the last wave of `history`. `fault` always holds the best that is known so far."""

    def __init__(self, bench: Bench, history: Sequence[Case], violation: Violation) -> None:
        self._bench = bench
        self._history = history
        self._oracle = violation.oracle
        self._suspect = None if violation.index is None else replace(history[violation.index], wait=DRAIN)
        self._is_dirty = True  # the engine has met the fault since it started
        self.fault = Fault(violation, history, len(history))
        if self._suspect and self._oracle == TEXT and not bench.subject.is_canary:
            self.fault.only = self._suspect.text

    async def is_models_own(self) -> bool:
        """Whether it is a miss that follows this prompt alone, whatever the cache and the neighbours."""
        suspect, subject = self._suspect, self._bench.subject
        if not suspect or self._oracle not in (TEXT, STEPS):
            return False
        if not subject.is_canary:
            return not await self._is_sure_of(suspect)
        if not await self._shows([suspect]):
            return False
        plain = suspect.without(suspect.features)
        if suspect.features and not suspect.features & MOVES_LOGITS and not await self._shows([plain]):
            return False
        rng, length = Random(suspect.dice), len(suspect.text.prompt)
        prefixes = (subject.prefix(rng.getrandbits(32), length - 3) for _ in range(_SIBLINGS))
        siblings = [replace(suspect, text=prefix.write(rng, 3)) for prefix in prefixes]
        return sum([bool(await self._shows([sibling])) for sibling in siblings]) < _LEAST_SIBLINGS

    async def confirm(self) -> bool:
        """Whether the fault shows again."""
        if not await self._spoils_any_request():
            # Damage to what is cached meets the same requests again. Replays could evict it, so this is first.
            is_lasting = await self._shows(self._last_waves(1), is_fresh=False)
            for cases in self._ever_longer():
                if await self._adopts(cases, tries=3 if len(cases) <= _SHORT_SCHEDULE else 1):
                    return True
            if not is_lasting:
                return False
        self.fault.needs_restart, self.fault.replays = True, 0
        if self._bench.target.launches:
            for cases in dict.fromkeys((tuple(self._last_waves(1)), tuple(self._history))):
                if await self._adopts(cases, tries=1):
                    break
        return True

    async def shrink(self, seconds: float) -> None:
        fault = self.fault
        if not fault.shown or (fault.needs_restart and not self._bench.target.launches):
            return
        ends_at = time.monotonic() + seconds
        await shrink(fault.cases, self._shows_twice, lambda: time.monotonic() < ends_at)
        if len(fault.cases) <= _SHORT_SCHEDULE and not fault.needs_restart:
            # Counted afresh, since the replays that chose this schedule had to show the fault.
            outcomes = [bool(await self._shows(fault.cases)) for _ in range(_COUNTED_REPLAYS)]
            fault.shown, fault.replays = sum(outcomes), len(outcomes)

    async def _shows_twice(self, cases: Sequence[Case]) -> Sequence[Case] | None:
        """Or shrinking would end at a schedule that showed the fault by luck."""
        if not (first := await self._shows(cases)):
            return None
        if self.fault.needs_restart:  # a second restart would take too much of the time
            self.fault.cases, self.fault.violation = first
        elif not await self._adopts(first[0], tries=2):
            return None
        return self.fault.cases

    async def _adopts(self, cases: Sequence[Case], tries: int) -> bool:
        for replays in range(1, tries + 1):
            if shown := await self._shows(cases):
                self.fault.cases, self.fault.violation = shown
                self.fault.shown, self.fault.replays = 1, replays
                return True
        if len(cases) == len(self._history):
            self.fault.replays += tries
        return False

    async def _shows(
        self, cases: Sequence[Case], is_fresh: bool = True
    ) -> tuple[Sequence[Case], Violation] | None:
        """The cases up to the drain after the violation, and the violation."""
        bench, restarts = self._bench, self.fault.needs_restart
        if restarts and self._is_dirty:
            await bench.start()
        player = bench.player(is_fresh=is_fresh and not restarts)
        violations = await bench.play(player, cases, self._oracle, self.fault.only)
        found = next((found for found in violations if found.oracle == self._oracle), None)
        # An engine that is looked at only for a crash, and had none, is as good as new.
        self._is_dirty = bool(violations) or self._oracle not in (ERRORS, LIVENESS)
        return (cases[: player.played], found) if found else None

    async def _spoils_any_request(self) -> bool:
        """Then any request would seem to show the fault, and none of them would on a fresh engine."""
        rng = Random(0)
        text = self._bench.subject.prefix(0, _CONTROL_WORDS).write(rng, 3)
        violations = await self._bench.play(
            self._bench.player(is_fresh=True), [Case(text, _CONTROL_TOKENS)], self._oracle, self.fault.only
        )
        return any(found.oracle in (self._oracle, ERRORS, LIVENESS) for found in violations)

    def _ever_longer(self) -> Iterator[Sequence[Case]]:
        if self._suspect:
            yield [self._suspect]
        waves, length = 1, 0
        while length < len(self._history):
            yield (cases := self._last_waves(waves))
            waves, length = 4 * waves, len(cases)

    def _last_waves(self, count: int) -> Sequence[Case]:
        starts = [at for at, case in enumerate(self._history) if case.wait == DRAIN]
        return self._history[starts[-count] if count < len(starts) else 0 :]

    async def _is_sure_of(self, case: Case) -> bool:
        """Whether the model, asked alone, gives the answer by margins that no rounding could turn."""
        bench, text = self._bench, case.text
        if not bench.fit.survey.gives_logprobs:
            return False
        prompt = Prompt("fuzz", None, "".join(text.prompt), case.max_tokens)
        salt = f"{time.time_ns()}" if bench.facts["takes_salts"] else None
        request = Request(
            bench.subject.model,
            "completions",
            prompt,
            asks_logprobs=True,
            cache_salt=salt,
            fields=bench.subject.body,
        )
        response = await bench.fit.server.transport.send(request, bench.facts["stall_s"])
        if response.status is None:
            raise NotReadyError(f"the server stopped answering ({response.error})")
        trace = trace_of(response.completion, "")
        is_right = "".join(text.answer).startswith(response.completion.text)
        return bool(trace and is_right and trace.rows["margin"].min() > GROSS_NATS)
