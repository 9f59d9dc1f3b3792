"""One replica's sentinels and fresh twins, kept within its budget. What they show is for the detector to say."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from alh.fitting import Fit
from alh.load.budget import TwinAllowance
from alh.load.client import computed_tokens, new_salt
from alh.probes.lab import Lab
from alh.records import RequestRecord, Role
from alh.watch.budget import HourlyBudget
from alh.watch.recorder import Recorder
from alh.workload.prompt import Prompt

_BASELINE_REPEATS = 2  # so that the server's own noise can be measured
_WARMUP_SENDS = 2  # hybrid models first hit a shared prefix on its third request
_BYTES_PER_TOKEN = 3  # fewer than most text has, so that a cost is seldom guessed too low
_USUAL_BLOCK_TOKENS = 16


class Progress(msgspec.Struct):
    """What a station has to know after a restart."""

    suffix: str  # of its prompt types' names
    prompts_digest: str
    baselines: set[str] = set()
    budget: HourlyBudget = msgspec.field(default_factory=HourlyBudget)
    healed_at: float | None = None


@dataclass(frozen=True)
class Line:
    """A hot type's sentinels on one engine. Each data-parallel engine has a cache, and so a line, of its own."""

    prompts: list[Prompt]
    rank: int | None


class Station:
    def __init__(
        self, name: str, fit: Fit, progress: Progress, recorder: Recorder, tokens_per_hour: int
    ) -> None:
        self.name = name
        self.fit = fit
        self.progress = progress
        self.lines = _lines(fit, progress.suffix)
        self.due_at = 0.0
        self._recorder = recorder
        self._tokens_per_hour = tokens_per_hour
        self._client = fit.client(recorder.add)
        self._clock = self._client.clock
        self._cache_tokens = (fit.survey.cache_tokens or 0) * len(fit.survey.metrics.scrapes)
        self._twins = TwinAllowance(self._cache_tokens)
        self._server_tokens = 0
        self._complaints: set[str] = set()

    @staticmethod
    def key(name: str) -> str:
        return f"sentinels of {name}"

    def save(self) -> None:
        self._recorder.store.remember(self.key(self.name), self.progress)

    async def sweep(self, number: int) -> None:
        """A line that has no baseline yet gets that instead."""
        tokens = 0
        for name, line in self.lines.items():
            if name not in self.progress.baselines:
                await self._take_baseline(name, line)
            elif records := await self.read(name, number):
                tokens += sum(map(computed_tokens, records))
                if records[-1].error:
                    break  # a hung replica would cost a time-out for each line
        now = self._clock.now()
        self.due_at = now + self.progress.budget.pause_s(tokens, self._tokens_per_hour, now)

    def can_afford(self, names: Sequence[str], readings: int = 1) -> bool:
        """At the cost of a cache that holds none of it."""
        cost = readings * sum(self._cold_tokens(self.lines[name]) for name in names)
        if self.progress.budget.last_hour(self._clock.now()) + cost <= self._tokens_per_hour:
            return True
        self._complain(
            f"some sentinels had to wait for the budget of {self._tokens_per_hour:,} tokens an hour"
        )
        return False

    async def read(self, name: str, sweep: int) -> list[RequestRecord]:
        line = self.lines[name]
        return await self._send(line, line.prompts, Role.SENTINEL, sweep) if self.can_afford([name]) else []

    async def send_twin(self, name: str, sweep: int) -> None:
        line = self.lines[name]
        if not self.can_afford([name]):
            return
        if self._cache_tokens and not self._twins.allows(self._prefix_tokens(line), await self._computed()):
            self._complain("some fresh twins had to wait, so as to hold under 5% of the cache")
            return
        prompts = [replace(line.prompts[0], cacheable_share=0.0), *line.prompts[1:]]
        records = await self._send(line, prompts, Role.TWIN, sweep, new_salt())
        if self._cache_tokens:
            self._twins.add(sum(map(computed_tokens, records)), self._server_tokens)

    def forget_twins(self) -> None:
        self._twins = TwinAllowance(self._cache_tokens)

    async def _take_baseline(self, name: str, line: Line) -> None:
        if not self.can_afford([name], readings=_BASELINE_REPEATS + 1):
            return
        records = await self._send(line, line.prompts[:1] * _WARMUP_SENDS, Role.WARMUP, None)
        if not records[-1].error:
            records = await self._send(line, line.prompts * _BASELINE_REPEATS, Role.SENTINEL, 0)
        if not records[-1].error:
            self.progress.baselines.add(name)
            self.save()
            await self.send_twin(name, 0)  # the cache may have been damaged before the watch began

    async def _send(
        self, line: Line, prompts: Sequence[Prompt], role: Role, sweep: int | None, salt: str | None = None
    ) -> list[RequestRecord]:
        records: list[RequestRecord] = []
        for prompt in prompts:
            records.append(
                await self._client.send(prompt, role, sweep=sweep, cache_salt=salt, rank=line.rank)
            )
            self.progress.budget.add(computed_tokens(records[-1]), self._clock.now())
            self.save()
            if records[-1].error:
                self._complain("some sentinels failed", f" ({records[-1].error})")
                break
        return records

    async def _computed(self) -> int:
        """Tokens that the replica has put in its cache, for all its clients. They push old twins out."""
        counters = await Lab(self.fit, self._client).counters(
            "prompt_tokens", "cache_hit_tokens", "output_tokens"
        )
        tokens = (
            int(counters[0] - counters[1] + counters[2]) if counters else self._client.computed_tokens.total()
        )
        if tokens < self._server_tokens:  # it restarted
            self.forget_twins()
        self._server_tokens = tokens
        return tokens

    def _prefix_tokens(self, line: Line) -> int:
        prompt = line.prompts[0]
        text = f"{prompt.system or ''}{prompt.text}"
        if self.fit.plan.spec.prompts:  # the user's own text may have no spaces to count
            return len(text.encode()) // _BYTES_PER_TOKEN
        return round(text.count(" ") * self.fit.tokens_per_word)

    def _cold_tokens(self, line: Line) -> int:
        # Rounding and EAGLE can each cost a block of a hit.
        missed = 3 * (self.fit.survey.block_tokens or _USUAL_BLOCK_TOKENS)
        return self._prefix_tokens(line) + sum(prompt.max_tokens + missed for prompt in line.prompts)

    def _complain(self, topic: str, detail: str = "") -> None:
        if topic not in self._complaints:
            self._complaints.add(topic)
            self._recorder.note(f"{self.name}: {topic}{detail}.", self._clock.now())


def _lines(fit: Fit, suffix: str) -> dict[str, Line]:
    ranks = [int(scrape.engine) for scrape in fit.survey.metrics.scrapes if scrape.engine.isdecimal()]
    lines = {}
    for rank in ranks if len(ranks) > 1 else [None]:
        for index in range(fit.plan.spec.types.hot):
            name = fit.plan.type_names[index] + suffix + ("" if rank is None else f" engine {rank}")
            lines[name] = Line([replace(p, prompt_type=name) for p in fit.plan.sentinels(index)], rank)
    return lines
