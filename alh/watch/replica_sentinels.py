"""When a watch sends one replica's sentinels and fresh twins, and what it remembers of them."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from alh.load.client import computed_tokens
from alh.model.records import Record, RequestRecord, Role
from alh.model.verdict import Finding, Shape
from alh.probes.context import guess_tokens
from alh.probes.two_ways import KNOWN_ANSWERS, TwoWays
from alh.run.fitting import Fit
from alh.run.recorder import Recorder
from alh.sentinels.budget import HourlyBudget, HourlySpending
from alh.sentinels.sender import Readings, SentinelSender, are_whole, has_failed
from alh.sentinels.sentinel_set import Baselines, SentinelSet
from alh.workload.prompt import Prompt
from alh.workload.spec import WARMUP_SENDS

BASELINE_READINGS = 3  # as many as the detector keeps, so that a new baseline replaces all of an old one
_NEWEST_ROUND = "sweep"
_RENEWAL_S, _RETRY_S = 3600.0, 600.0
_KNOWN_ANSWERS_SHARE = 0.2  # of an hour's budget; with less, it all goes to the sentinels
_USUAL_BLOCK_TOKENS = 16
_MISSED_BLOCKS = 3  # rounding and EAGLE can each cost a block of a hit, and the question is new


class ReplicaProgress(msgspec.Struct):
    """What has to be known after a restart. Its strings and keys name sets."""

    prompts_digest: str
    budget: HourlySpending = msgspec.field(default_factory=HourlySpending)
    baseline_answers: dict[str, int] = {}
    twinned: set[str] = set()  # a fresh twin has checked their baseline
    damaged_baselines: set[str] = set()
    reset_at: float | None = None
    unhealed: set[str] = set()  # the last reset did not bring them back

    @staticmethod
    def key(replica: str) -> str:
        return f"sentinels of {replica}"


def sets_of(fit: Fit, sentinels: Sequence[Sequence[Prompt]], suffix: str) -> Iterator[SentinelSet]:
    """`sentinels` has the prompts of each hot type, and `suffix` tells one replica's sets from another's."""
    ranks = fit.survey.metrics.ranks
    missed_tokens = _MISSED_BLOCKS * (fit.survey.block_tokens or _USUAL_BLOCK_TOKENS)
    for rank in ranks if len(ranks) > 1 else [None]:
        for prompts in sentinels:
            name = prompts[0].prompt_type + suffix + ("" if rank is None else f" engine {rank}")
            yield SentinelSet(
                name,
                [replace(prompt, prompt_type=name) for prompt in prompts],
                rank,
                guess_tokens(prompts[0], fit),
                sum(prompt.max_tokens + missed_tokens for prompt in prompts),
            )


class ReplicaSentinels:
    def __init__(
        self,
        name: str,
        fit: Fit,
        sets: Sequence[SentinelSet],
        progress: ReplicaProgress,
        sink: Recorder,
        tokens_per_hour: int,
        suffix: str = "",
    ) -> None:
        self.name = name
        self.progress = progress
        self.transport = fit.server.transport
        self.dialect = fit.dialect
        self._sets: dict[str, SentinelSet] = {}
        self._sink = sink
        self._round = sink.state.recall(_NEWEST_ROUND, int) or 0
        client = fit.client(sink.add)
        self._baselines = Baselines()
        self.add(sets)
        cache_tokens = (fit.survey.cache_tokens or 0) * fit.survey.caches
        self.budget = HourlyBudget(
            tokens_per_hour, progress.budget, cache_tokens, self.transport, self._complain
        )
        self._sender = SentinelSender(
            client,
            self._sets.__getitem__,
            self._baselines,
            self.budget,
            sink.wants_twins,
            is_patient=False,
            on_record=self._take,
        )
        self._two_ways = TwoWays(
            fit, fit.client(self._take_known), KNOWN_ANSWERS + suffix, self.budget.allows
        )
        self._known_name, self._renew_at = KNOWN_ANSWERS + suffix, 0.0
        self._refused: set[str] = set()  # sets whose last prompt the replica would not take
        self._complaints: set[str] = set()

    def add(self, sets: Sequence[SentinelSet]) -> None:
        for each in sets:  # a baseline's prompts are sent in turn, and none is left out
            self._sets[each.name], answers = each, self.progress.baseline_answers.get(each.name, 0)
            for prompt in (each.prompts * BASELINE_READINGS)[:answers]:
                self._baselines.add(each.name, prompt.prompt_id, 0)

    def remove(self, names: Sequence[str]) -> None:
        """Their baselines hold, should they be added again."""
        for name in names:
            del self._sets[name]
            self._baselines.forget(name)

    def lacks_reading(self, names: Sequence[str]) -> bool:
        return not self._baselines.compared.issuperset(names)

    def save(self) -> None:
        self._sink.state.remember(ReplicaProgress.key(self.name), self.progress)

    @property
    def damage(self) -> dict[str, Finding]:
        """The open alerts of its sets that a fresh twin has put down to the cache."""
        return {
            finding.prompt_type: finding
            for finding in self._sink.open_alerts
            if finding.prompt_type in self._sets and finding.cache_damaged and finding.fresh_twin is not None
        }

    async def send_round(self) -> float:
        """Returns how long the next has to wait. A set that has no baseline yet gets that instead."""
        self._drop_damaged_baselines()
        ready = [name for name, sentinels in self._sets.items() if self._has_baseline(sentinels)]
        readings = await self._sender.send_round(ready, self._next_round())
        for sentinels in list(self._sets.values()):
            if not (self._has_baseline(sentinels) or await self._take_baseline(sentinels)):
                if self._sender.is_hung:
                    break
            # The cache may have been damaged before the watch began.
            elif sentinels.name not in self.progress.twinned and await self._sender.send_twin(sentinels, 0):
                self.progress.twinned.add(sentinels.name)
                self.save()
        known = await self._ask_known_answers() if readings and self._two_ways.cold_tokens else []
        await self._sink.flush()
        tokens = sum(computed_tokens(record) for records in (*readings.values(), known) for record in records)
        return self.progress.budget.pause_s(tokens, self.budget.tokens_per_hour, self.transport.clock.now())

    async def read(self, names: Sequence[str]) -> Readings:
        return await self._sender.read(names, self._next_round())

    def can_afford(self, names: Sequence[str], readings: int = 1) -> bool:
        return self.budget.allows(sum(self._sets[name].cold_tokens(readings) for name in names))

    async def _ask_known_answers(self) -> list[RequestRecord]:
        """New prompts show the way into the cache again. Under an alert they stay, so that it can resolve."""
        two_ways, now = self._two_ways, self.transport.clock.now()
        is_alerting = any(finding.prompt_type == self._known_name for finding in self._sink.open_alerts)
        is_affordable = two_ways.cold_tokens <= _KNOWN_ANSWERS_SHARE * self.budget.tokens_per_hour
        if is_affordable and now >= self._renew_at and not (is_alerting and two_ways.prompts):
            await two_ways.ask_cold_and_cached()
            self._renew_at = now + (_RENEWAL_S if two_ways.prompts else _RETRY_S)
            return []
        return await two_ways.ask_again()

    def _take_known(self, record: Record) -> None:
        self._sink.add(record)
        if isinstance(record, RequestRecord):
            self.budget.spend(record)

    def _next_round(self) -> int:
        """Replicas that keep pace with each other share their rounds' numbers."""
        self._round = max(self._sink.state.recall(_NEWEST_ROUND, int) or 0, self._round + 1)
        self._sink.state.remember(_NEWEST_ROUND, self._round)
        return self._round

    def _has_baseline(self, sentinels: SentinelSet, readings: int = BASELINE_READINGS) -> bool:
        return self._baselines.answers[sentinels.name].total() >= readings * len(sentinels.prompts)

    def _drop_damaged_baselines(self) -> None:
        """A baseline that was taken with damage would hide its return.

        The detector moves to the healed round by itself, but only round 0 outlasts a roll-up and a restart.
        """
        damaged = {name for name, finding in self.damage.items() if finding.shape is Shape.LEVEL}
        for name in self.progress.damaged_baselines - damaged:
            self._baselines.forget(name)
            self.progress.baseline_answers[name] = 0
        self.progress.damaged_baselines = damaged
        self.save()

    async def _take_baseline(self, sentinels: SentinelSet) -> bool:
        """One that was cut short goes on from the same prompt, since the detector needs whole readings."""
        warmup = sentinels.prompts[:1] * WARMUP_SENDS
        if sentinels.name in self._refused or not self.can_afford([sentinels.name], BASELINE_READINGS + 1):
            return False
        if not are_whole(await self._sender.send(sentinels, warmup, Role.WARMUP), warmup):
            return False
        for readings in range(1, BASELINE_READINGS + 1):
            await self._sender.add_to_baseline(sentinels, readings)
            if not self._has_baseline(sentinels, readings):
                return False
        return True

    def _take(self, record: RequestRecord) -> None:
        name = record.prompt_type
        self._refused.discard(name)
        if self._sender.is_hung:
            self._sets[name] = self._sets.pop(name)  # it goes last, and holds up no other
        if has_failed(record):
            self._complain("some sentinels failed", f" ({record.error})")
        elif record.error:
            self._refused.add(name)
            self._complain(f"a sentinel of {name} was refused, so that type is not judged")
        else:
            self.budget.spend(record)
            self.progress.baseline_answers[name] = self._baselines.answers[name].total()
            self.save()

    def _complain(self, topic: str, detail: str = "") -> None:
        if topic not in self._complaints:
            self._complaints.add(topic)
            self._sink.note(f"{self.name}: {topic}{detail}.")
