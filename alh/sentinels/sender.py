"""One replica's sentinels and fresh twins, kept within its budget. What they show is for the detector to say."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from alh.load.client import computed_tokens, new_salt
from alh.model.records import REFUSED, RequestRecord, Role
from alh.model.verdict import Finding, Shape
from alh.probes.context import ProbeContext
from alh.run.fitting import Fit
from alh.run.watch_recorder import Recorder
from alh.sentinels.budget import TwinAllowance
from alh.sentinels.hourly_budget import HourlyBudget
from alh.sentinels.sentinel_set import BASELINE_READINGS, SentinelSet
from alh.workload.prompt import Prompt
from alh.workload.spec import WARMUP_SENDS

_SWEEP = "sweep"
_SLOW_FAILURE_S = 5.0


class SenderState(msgspec.Struct):
    """What a sender has to know after a restart. Its sets and keys name lines."""

    prompts_digest: str
    budget: HourlyBudget = msgspec.field(default_factory=HourlyBudget)
    baseline_answers: dict[str, int] = {}
    twinned: set[str] = set()  # a fresh twin has checked their baseline
    damaged_baselines: set[str] = set()
    reset_at: float | None = None
    unhealed: set[str] = set()  # the last reset did not bring them back

    @staticmethod
    def key(replica: str) -> str:
        return f"sentinels of {replica}"


class Sweeps:
    """Numbers a fleet's sweeps, so that replicas which keep pace with each other share them."""

    def __init__(self, recorder: Recorder) -> None:
        self._store = recorder.store
        self.newest = self._store.recall(_SWEEP, int) or 0

    def after(self, sweep: int) -> int:
        self.newest = max(self.newest, sweep + 1)
        self._store.remember(_SWEEP, self.newest)
        return self.newest


class SentinelSender:
    def __init__(
        self,
        name: str,
        fit: Fit,
        lines: Sequence[SentinelSet],
        progress: SenderState,
        recorder: Recorder,
        sweeps: Sweeps,
        tokens_per_hour: int,
    ) -> None:
        self.name = name
        self.progress = progress
        self.transport = fit.server.transport
        self._lines = {line.name: line for line in lines}
        self._recorder = recorder
        self._sweeps = sweeps
        self._sweep = sweeps.newest
        self._tokens_per_hour = tokens_per_hour
        self._context = ProbeContext(fit, fit.client(recorder.add))
        self._now = self.transport.clock.now
        self._cache_tokens = (fit.survey.cache_tokens or 0) * len(fit.survey.metrics.scrapes)
        self._twins = TwinAllowance(self._cache_tokens)
        self._server_tokens = 0
        self._refused: set[str] = set()  # lines whose last prompt the replica would not take
        self._complaints: set[str] = set()
        self._is_hung = False  # the last request failed slowly, so each further line would cost a time-out

    def save(self) -> None:
        self._recorder.store.remember(SenderState.key(self.name), self.progress)

    @property
    def damage(self) -> dict[str, Finding]:
        """The open alerts of its lines that a fresh twin has put down to the cache."""
        return {
            finding.prompt_type: finding
            for finding in self._recorder.open_alerts
            if finding.prompt_type in self._lines and finding.cache_damaged and finding.fresh_twin is not None
        }

    async def sweep(self) -> float:
        """Returns how long the next has to wait. A line that has no baseline yet gets that instead."""
        self._drop_damaged_baselines()
        ready = [name for name, line in self._lines.items() if self._has_baseline(line)]
        readings = await self.read(ready)
        for name in self._recorder.wants_twins():
            if name in readings:
                await self._send_twin(self._lines[name], self._sweep)
        for line in list(self._lines.values()):
            if not (self._has_baseline(line) or await self._take_baseline(line)):
                if self._is_hung:
                    break
                continue
            # The cache may have been damaged before the watch began.
            if line.name not in self.progress.twinned and await self._send_twin(line, 0):
                self.progress.twinned.add(line.name)
                self.save()
        self._recorder.flush()
        tokens = sum(computed_tokens(record) for records in readings.values() for record in records)
        return self.progress.budget.pause_s(tokens, self._tokens_per_hour, self._now())

    async def read(self, names: Sequence[str]) -> dict[str, list[RequestRecord]]:
        """The sentinels of these lines, as far as the budget and the replica allow."""
        self._sweep = self._sweeps.after(self._sweep)
        readings = {}
        for line in map(self._lines.__getitem__, names):
            if self.can_afford([line.name]):
                records = await self._send(line, line.prompts, Role.SENTINEL, self._sweep)
                if len(records) == len(line.prompts):
                    readings[line.name] = records
                elif self._is_hung:
                    break
        return readings

    def can_afford(self, names: Sequence[str], readings: int = 1) -> bool:
        return self._has_room(sum(self._lines[name].cold_tokens(readings) for name in names))

    def forget_twins(self) -> None:
        self._twins = TwinAllowance(self._cache_tokens)

    def _has_room(self, tokens: int) -> bool:
        if self.progress.budget.last_hour(self._now()) + tokens <= self._tokens_per_hour:
            return True
        self._complain(f"some sentinels waited for the budget of {self._tokens_per_hour:,} tokens an hour")
        return False

    def _has_baseline(self, line: SentinelSet) -> bool:
        return self.progress.baseline_answers.get(line.name) == BASELINE_READINGS * len(line.prompts)

    def _drop_damaged_baselines(self) -> None:
        """A baseline that was taken with damage would hide its return.

        The detector moves to the healed sweep by itself, but only sweep 0 outlasts a roll-up and a restart.
        """
        damaged = {name for name, finding in self.damage.items() if finding.shape is Shape.LEVEL}
        for name in self.progress.damaged_baselines - damaged:
            self.progress.baseline_answers[name] = 0
        self.progress.damaged_baselines = damaged
        self.save()

    async def _take_baseline(self, line: SentinelSet) -> bool:
        """One that was cut short goes on from the same prompt, since the detector needs whole readings."""
        warmup = line.prompts[:1] * WARMUP_SENDS
        if line.name in self._refused or not self.can_afford([line.name], BASELINE_READINGS + 1):
            return False
        if len(await self._send(line, warmup, Role.WARMUP, None)) < len(warmup):
            return False
        answers = self.progress.baseline_answers
        for prompt in (line.prompts * BASELINE_READINGS)[answers.setdefault(line.name, 0) :]:
            if not await self._send(line, [prompt], Role.SENTINEL, 0):
                return False
            answers[line.name] += 1
        return True

    async def _send_twin(self, line: SentinelSet, sweep: int) -> bool:
        if not self.can_afford([line.name]):
            return False
        # Its own size is left out, or a prefix that is large for the cache would never get a twin.
        if self._cache_tokens and not self._twins.allows(0, await self._computed()):
            self._complain("some fresh twins waited, since earlier ones still held 5% of the cache")
            return False
        prompts = [replace(line.prompts[0], cacheable_share=0.0), *line.prompts[1:]]
        records = await self._send(line, prompts, Role.TWIN, sweep, new_salt())
        if self._cache_tokens:
            self._twins.add(sum(map(computed_tokens, records)), self._server_tokens)
        return len(records) == len(prompts)

    async def _send(
        self,
        line: SentinelSet,
        prompts: Sequence[Prompt],
        role: Role,
        sweep: int | None,
        salt: str | None = None,
    ) -> list[RequestRecord]:
        """The answers up to the first failure, or the end of the budget."""
        records = []
        self._refused.discard(line.name)
        self._is_hung = False
        for prompt in prompts:
            # Where the cache has stopped working, every request costs its whole prompt.
            if not self._has_room(line.prefix_tokens + prompt.max_tokens):
                break
            record = await self._context.client.send(
                prompt, role, sweep=sweep, cache_salt=salt, rank=line.rank
            )
            if record.error:
                if (record.latency_s or 0) > _SLOW_FAILURE_S:
                    self._is_hung = True
                    self._lines[line.name] = self._lines.pop(line.name)  # it goes last, and holds up no other
                if record.error.startswith(REFUSED):
                    self._refused.add(line.name)
                    self._complain(f"a sentinel of {line.name} was refused, so that type is not judged")
                else:
                    self._complain("some sentinels failed", f" ({record.error})")
                break
            records.append(record)
            self.progress.budget.add(computed_tokens(record), self._now())
            self.save()
        return records

    async def _computed(self) -> int:
        """Tokens that the replica has put in its cache, for all its clients. They push old twins out."""
        total = await self._context.counters()
        prompted, hit, generated = total.prompt_tokens, total.cache_hit_tokens, total.output_tokens
        if prompted is not None and hit is not None and generated is not None:
            if prompted - hit + generated < self._server_tokens:  # it restarted
                self.forget_twins()
            self._server_tokens = int(prompted - hit + generated)
        return self._server_tokens

    def _complain(self, topic: str, detail: str = "") -> None:
        if topic not in self._complaints:
            self._complaints.add(topic)
            self._recorder.note(f"{self.name}: {topic}{detail}.", self._now())
