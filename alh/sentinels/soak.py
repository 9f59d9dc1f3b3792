"""Sends sentinels and their fresh twins. What they show is for the detector to say."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice

from alh.load.client import Client, computed_tokens, new_salt
from alh.model.records import REFUSED, RequestRecord, Role
from alh.sentinels.budget import SweepBudget, TwinAllowance
from alh.soak.progress import SoakProgress
from alh.workload.plan import Plan
from alh.workload.prompt import Prompt

_BASELINE_REPEATS = 2  # of hot types, so that the server's own noise can be measured
_SHORTEST_GAP_S = 10.0
_LONGEST_GAP_S = 300.0
_GAP_SHARE = 1 / 30  # of the time run so far
_BUDGET_POLL_S = 1.0
_TRIES = 5  # a reading needs every prompt, so one failure would throw away the others' answers
_FIRST_PAUSE_S = 0.05


class SoakSentinels:
    def __init__(
        self,
        client: Client,
        plan: Plan,
        cache_tokens: int,
        wants_twins: Callable[[], Awaitable[Sequence[str]]],
        rank: int | None = None,
        *,
        progress: SoakProgress | None = None,
        shards: int = 1,
    ) -> None:
        """One of the `shards` sends the sentinels, and the traffic of all pays for them."""
        progress = progress or SoakProgress()
        self._baselines = progress.baselines
        self._shards = shards
        self._client = client
        self._plan = plan
        self._rank = rank
        self._wants_twins = wants_twins
        self._hot = range(plan.spec.types.hot)
        self._cold = range(plan.spec.types.hot, plan.spec.types.count)
        self._rotation = cycle(self._cold)
        self._sweep = progress.sweep
        self._budget = SweepBudget()
        self._allowance = TwinAllowance(cache_tokens)
        self._twin_tokens: dict[int, int] = {}  # what a twin of each type would compute
        self._baseline_tokens = 0
        self._late_share: float | None = None
        self._refused_twins = False
        self._lacking: dict[
            int, str
        ] = {}  # the types whose baseline may get another try, and why it needs one
        self._failures_in_a_row = 0

    async def take_baseline(self, advance: Callable[[int, int], None] = lambda *_: None) -> None:
        """One request at a time, before any traffic has had a chance to damage the cache."""
        turns = [(index, 1) for index in self._cold]
        turns += [(index, repeat + 1) for repeat in range(_BASELINE_REPEATS) for index in self._hot]
        for done, (index, readings) in enumerate(turns, 1):
            await self._add_to_baseline(index, 1 if index in self._lacking else readings)
            advance(done, len(turns))
        await self._send_twin(0, sweep=0)  # shows a cache that is wrong from the start
        self._baseline_tokens = self._spent_tokens

    async def sweep_until(self, starts_at: float, ends_at: float) -> None:
        clock = self._client.clock
        cold_per_sweep = min(self._plan.spec.sentinels.cold_types_per_sweep, len(self._cold))
        cost_tokens, next_sweep_at = 0, clock.now() + _SHORTEST_GAP_S
        while clock.now() + _BUDGET_POLL_S < ends_at:
            await clock.sleep_until(clock.now() + _BUDGET_POLL_S)
            elapsed_s, spent_tokens = clock.now() - starts_at, self._spent_tokens
            affordable = self._budget.allows(cost_tokens, elapsed_s, self._traffic_tokens, spent_tokens)
            if affordable and clock.now() >= next_sweep_at:
                types = [*self._hot, *islice(self._rotation, cold_per_sweep)]
                late = await self._take_late_baselines(types, ends_at)
                await self._run_sweep([index for index in types if index not in late], ends_at)
                cost_tokens = self._spent_tokens - spent_tokens
                next_sweep_at = clock.now() + min(
                    max(_SHORTEST_GAP_S, elapsed_s * _GAP_SHARE), _LONGEST_GAP_S
                )

    async def close(self) -> None:
        """A last look at the hot types, with the server as quiet as it was for the baseline."""
        self._late_share = self._budget.late_share(self._traffic_tokens, self._spent_tokens)
        await self._run_sweep(self._hot, float("inf"))

    def baseline_notes(self) -> list[str]:
        notes = []
        names = self._plan.type_names
        if unanswered := [index for index in self._lacking if not self._baselines.answers[names[index]]]:
            notes.append(
                f"Types with no baseline yet, since none of their sentinels was answered: {len(unanswered):,}, "
                f"such as {names[unanswered[0]]} ({self._lacking[unanswered[0]]})."
            )
        if self._refused_twins:  # the baseline's is refused only if it is too large by itself
            notes.append(
                f"A fresh twin takes about {self._twin_tokens[0]:,} tokens, over 5% of the cache. Without twins an "
                "alert cannot say whether the cache is to blame; use shorter prompts, or `alh probe --workload` "
                "afterwards."
            )
        return notes

    def cost_note(self) -> str | None:
        tokens = self._client.computed_tokens
        if not (spent := tokens[Role.SENTINEL] + tokens[Role.TWIN]):
            return None
        late = "" if self._late_share is None else f", and {self._late_share:.1%} after the first half hour"
        refused = " Some twins were not sent, to stay under 5%." if self._refused_twins else ""
        return (
            f"Sentinels and twins took {spent / self._all_tokens:.1%} of the {self._all_tokens:,} tokens computed"
            f"{late}. Twins held at most {self._allowance.peak_share:.1%} of the cache.{refused}"
        )

    @property
    def _traffic_tokens(self) -> int:
        return self._client.computed_tokens[Role.TRAFFIC] * self._shards

    @property
    def _all_tokens(self) -> int:
        tokens = self._client.computed_tokens
        return tokens.total() - tokens[Role.TRAFFIC] + self._traffic_tokens

    @property
    def _spent_tokens(self) -> int:
        tokens = self._client.computed_tokens
        return tokens[Role.SENTINEL] + tokens[Role.TWIN] - self._baseline_tokens

    async def _run_sweep(self, types: Sequence[int], ends_at: float) -> None:
        self._sweep += 1
        for index in types:
            if self._client.clock.now() < ends_at:
                await self._send_sentinels(index)
        for name in await self._wants_twins():
            if self._client.clock.now() < ends_at:
                await self._send_twin(self._plan.type_names.index(name), self._sweep)

    async def _take_late_baselines(self, types: Sequence[int], ends_at: float) -> set[int]:
        """Returns the types that got answers, which a reading in the same sweep could tell nothing about."""
        late = set()
        for index in dict.fromkeys([*types, *self._lacking]):
            if self._client.clock.now() < ends_at and await self._add_to_baseline(index, 1):
                late.add(index)
                await self._send_twin(index, sweep=0)  # by now the cache may be damaged
        return late

    async def _add_to_baseline(self, index: int, readings: int) -> bool:
        """Sends the prompts that have fewer answers than that, and says whether any was answered."""
        name, prompts = self._plan.type_names[index], self._plan.sentinels(index)
        missing = [prompt for prompt in prompts if self._baselines.lacks(name, prompt.prompt_id, readings)]
        records = await self._send_all(missing, Role.SENTINEL, sweep=0)
        self._size_twin(index, records)
        errors = [record.error for record in records if record.error]
        if readings == 1:
            self._lacking.pop(index, None)
            if any(map(_has_failed, records)) or 0 < len(errors) == len(prompts):
                self._lacking[index] = errors[0]
        return len(errors) < len(records)

    async def _send_sentinels(self, index: int) -> None:
        self._size_twin(index, await self._send_all(self._with_baseline(index), Role.SENTINEL, self._sweep))

    def _with_baseline(self, index: int) -> list[Prompt]:
        answers = self._baselines.answers[self._plan.type_names[index]]
        return [prompt for prompt in self._plan.sentinels(index) if answers[prompt.prompt_id]]

    def _size_twin(self, index: int, records: Sequence[RequestRecord]) -> None:
        answered = [record for record in records if not record.error]
        if answered and index not in self._twin_tokens and len(answered) >= len(self._with_baseline(index)):
            # A twin computes the whole document once, then what each further question computes here.
            cold_start = (answered[0].prompt_tokens or 0) + (answered[0].output_tokens or 0)
            self._twin_tokens[index] = cold_start + sum(map(computed_tokens, answered[1:]))

    async def _send_twin(self, index: int, sweep: int) -> None:
        if (tokens := self._twin_tokens.get(index)) is None:
            return
        if not self._allowance.allows(tokens, self._all_tokens):
            self._refused_twins = True
            return
        first, *rest = self._with_baseline(index)
        salt = new_salt()
        # Only once, since a try that failed half-way may have filled the cache.
        record = await self._client.send(
            replace(first, cacheable_share=0.0), Role.TWIN, sweep=sweep, cache_salt=salt, rank=self._rank
        )
        if not record.error:
            await self._send_all(rest, Role.TWIN, sweep, salt)
        self._allowance.add(tokens, self._all_tokens)

    async def _send_all(
        self, prompts: Sequence[Prompt], role: Role, sweep: int, salt: str | None = None
    ) -> list[RequestRecord]:
        """The last try of each. It stops where the failures go on past one prompt, and so are the server's."""
        records: list[RequestRecord] = []
        for prompt in prompts:
            records.append(await self._send(prompt, role, sweep, salt))
            if self._failures_in_a_row > _TRIES:
                break
        return records

    async def _send(self, prompt: Prompt, role: Role, sweep: int, salt: str | None) -> RequestRecord:
        while True:
            record = await self._client.send(prompt, role, sweep=sweep, cache_salt=salt, rank=self._rank)
            self._failures_in_a_row = self._failures_in_a_row + 1 if _has_failed(record) else 0
            if role is Role.SENTINEL and not record.error:
                self._baselines.add(record.prompt_type, record.prompt_id, sweep)
            if not 0 < self._failures_in_a_row < _TRIES:
                return record
            await asyncio.sleep(_FIRST_PAUSE_S * 2 ** (self._failures_in_a_row - 1))


def _has_failed(record: RequestRecord) -> bool:
    """A user's own prompt that is refused would be refused again, and says nothing of the next one."""
    return record.error is not None and not record.error.startswith(REFUSED)
