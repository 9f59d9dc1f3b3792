"""False alarms and catches on simulated two-minute soaks of a GPU, whose batches round differently.

The model follows what vLLM 0.36.0 did on an H200 with a small, unsure model: exact when alone; in a batch, logprobs
that move by up to 0.1 nats, answers that fork at near ties, and a draft that flips in about one answer of ten,
more often to the worse. `scale` multiplies the rounding, for larger models.
"""

import argparse
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from alh.analysis.detector import Detector
from alh.model.batch import Batch, Bools, Floats
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, Pulse, Record, RequestRecord, Role
from alh.model.token_trace import Token, TokenTrace
from alh.model.verdict import Outcome, Signal, Verdict

EPOCH = 1_800_000_000.0
NAMES = tuple(f"type-{index}" for index in range(5))
_PROMPTS, _TOKENS, _DRAFTS = 12, 40, 4
_ROUNDS, ROUND_S = 7, 16
_MEDIAN_MARGIN_NATS, _MARGIN_SPREAD = 1.5, 1.3
_LOGPROB_NOISE_NATS, _MARGIN_NOISE_NATS = 0.022, 0.07
_DRAFT_RIGHT, _FLIP_TO_WRONG, _FLIP_TO_RIGHT = 0.85, 0.005, 0.012
_PLAUSIBLE_NATS = 3.0  # a token that is a twentieth as likely as the best


@dataclass(frozen=True)
class Damage:
    """To the first so many types' cached prefixes. A fresh twin is free of it."""

    types: int = len(NAMES)
    swapped_share: float = 0.0  # of the tokens, to their runner-up
    logprob_nats: float = 0.0
    draft_share: float = 0.0  # of the drafts that were right


@dataclass
class Gpu:
    seed: int
    scale: float = 1.0
    damage: Damage | None = None
    gives_logprobs: bool = True

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng([self.seed, 1])

    def answer(self, kind: int, prompt: int, is_loaded: bool, is_damaged: bool) -> dict[str, Any]:
        """As fields of a record."""
        margins, right = self._text(kind, prompt)
        logprobs, noise = -np.exp(-margins), self.scale * is_loaded
        logprobs = logprobs + self._rng.normal(0, _LOGPROB_NOISE_NATS * noise, _TOKENS)
        margins = margins + self._rng.normal(0, _MARGIN_NOISE_NATS * noise, _TOKENS)
        flips = self._rng.random(_TOKENS) / max(min(noise, 2), 1e-9)
        right = np.where(right, flips > _FLIP_TO_WRONG, flips < _FLIP_TO_RIGHT)
        if is_damaged and (damage := self.damage) and kind < damage.types:
            own = np.random.default_rng([self.seed, kind, prompt, 2])
            is_plausible = margins < _PLAUSIBLE_NATS
            margins[is_plausible & (own.random(_TOKENS) * is_plausible.mean() < damage.swapped_share)] *= -1
            logprobs = logprobs + own.normal(0, damage.logprob_nats, _TOKENS)
            right &= own.random(_TOKENS) >= damage.draft_share
        fork = int(np.argmax(np.append(margins < 0, True)))
        if fork < _TOKENS:
            other_margins, other_right = self._text(kind, prompt, fork + 1)
            margins[fork:] = -margins[fork], *other_margins[fork + 1 :]
            right[fork:] = other_right[fork:]
        words = [f"{at} {fork if at >= fork else ''}" for at in range(_TOKENS)]
        steps = list(_steps(right))
        trace = TokenTrace.of(f"{kind}/{prompt}", list(map(Token, words, logprobs, margins)), [1, *steps])
        return {
            "text_crc": zlib.crc32("".join(words).encode()),
            "token_trace": trace.pack() if self.gives_logprobs else None,
            "spec_steps": len(steps),
            "accepted_tokens": sum(steps) - len(steps),
        }

    def _text(self, kind: int, prompt: int, branch: int = 0) -> tuple[Floats, Bools]:
        """Each token's margin, and whether the drafter has it right."""
        rng = np.random.default_rng([self.seed, kind, prompt, 3, branch])
        margins = rng.exponential(_MEDIAN_MARGIN_NATS / np.log(2), _TOKENS) ** _MARGIN_SPREAD + 0.07
        return margins, rng.random(_TOKENS) < _DRAFT_RIGHT


def _steps(right: Bools) -> Iterator[int]:
    done = 1
    while done < _TOKENS:
        tokens = 1 + int(np.argmin(np.append(right[done : done + _DRAFTS], False)))
        done += tokens
        yield tokens


class Soak:
    """In the order of a real one. Any damage is there from the first traffic on."""

    def __init__(
        self, answer: Callable[[int, int, bool, bool], dict[str, Any]], types: int = len(NAMES)
    ) -> None:
        self.detector = Detector(Policy(), is_soak=True)
        self._answer, self._names = answer, NAMES[:types]
        self._records: list[Record] = []
        self._now, self._is_loaded = EPOCH, False

    def run(self) -> Verdict:
        for name in self._names * 2:
            self._ask(name, Role.SENTINEL, 0)
        self._ask(self._names[0], Role.TWIN, 0)
        self._set_load(True)
        for number in range(1, _ROUNDS + 1):
            self._traffic()
            self._round(self._names, number)
        self._set_load(False)
        names = self._names
        while names:
            self._round(names, number := number + 1)
            names = tuple(self._fed().wants_readings())
        return self._fed().verdict()

    def _set_load(self, is_loaded: bool) -> None:
        self._is_loaded = is_loaded
        kind = EventKind.TRAFFIC_STARTED if is_loaded else EventKind.TRAFFIC_ENDED
        self._records.append(Event(observed_at=self._now, kind=kind))

    def _traffic(self) -> None:
        for _ in range(ROUND_S):
            self._now += 1
            self._records.append(Pulse(observed_at=self._now, in_flight=10, silent_s=0))
            for name in self._names:
                self._add(name, spec_steps=11, accepted_tokens=28)

    def _round(self, names: tuple[str, ...], number: int) -> None:
        for name in names:
            self._ask(name, Role.SENTINEL, number)
        for name in self._fed().wants_twins():
            self._ask(name, Role.TWIN, number)

    def _ask(self, name: str, role: Role, number: int) -> None:
        for prompt in range(_PROMPTS):
            is_damaged = role is Role.SENTINEL and number > 0
            answer = self._answer(NAMES.index(name), prompt, self._is_loaded, is_damaged)
            self._add(name, role=role, sweep=number, prompt_id=prompt, **answer)

    def _add(self, name: str, **fields: Any) -> None:
        self._now += 0.002
        self._records.append(
            RequestRecord(timestamp=self._now, prompt_type=name, output_tokens=_TOKENS, **fields)
        )

    def _fed(self) -> Detector:
        records, self._records = self._records, []
        self.detector.feed(Batch.of(records))
        return self.detector


def _caught(gpu: Gpu, signal: Signal, runs: int) -> int:
    verdicts = (Soak(replace(gpu, seed=seed).answer).run() for seed in range(runs))
    return sum(any(finding.signal is signal for finding in verdict.findings) for verdict in verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=300, help="healthy runs; each other row has a tenth as many"
    )
    runs = parser.parse_args().runs
    is_met = True
    for name, gpu, count in (
        ("as measured", Gpu(0), runs),
        ("five times the rounding", Gpu(0, scale=5), runs // 10),
        ("no logprobs", Gpu(0, gives_logprobs=False), runs // 10),
    ):
        verdicts = [Soak(replace(gpu, seed=seed).answer).run() for seed in range(count)]
        alarms = sum(verdict.verdict is not Outcome.PASS for verdict in verdicts)
        bound = median(verdict.ruled_out_loss or 1 for verdict in verdicts)
        print(f"healthy, {name}: {alarms} of {count} did not pass; the median run ruled out {bound:.1%}")
        is_met &= count < runs or alarms <= 0.01 * runs
    for name, damage, signal in (
        ("3% of all types' tokens change to plausible ones", Damage(swapped_share=0.03), Signal.OUTPUT),
        ("3% of one type's do", Damage(types=1, swapped_share=0.03), Signal.OUTPUT),
        ("one type's logprobs move by 0.2 nats", Damage(types=1, logprob_nats=0.2), Signal.OUTPUT),
        (
            "one type loses 3% of its right drafts",
            Damage(types=1, draft_share=0.03),
            Signal.ACCEPTANCE_LENGTH,
        ),
    ):
        caught = _caught(Gpu(0, damage=damage), signal, runs // 10)
        print(f"{name}: caught in {caught} of {runs // 10}")
        is_met &= damage.types == 1 or caught == runs // 10
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
