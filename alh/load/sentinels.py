"""Sends sentinels and their fresh twins. What they show is for the detector to say."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice

from alh.load.budget import SweepBudget, TwinAllowance
from alh.load.client import Client, computed_tokens, new_salt
from alh.records import REFUSED, RequestRecord, Role
from alh.workload.plan import Plan

_BASELINE_REPEATS = 2  # of hot types, so that the server's own noise can be measured
_SHORTEST_GAP_S = 10.0
_LONGEST_GAP_S = 300.0
_GAP_SHARE = 1 / 30  # of the time run so far
_BUDGET_POLL_S = 1.0


class Sentinels:
    def __init__(
        self,
        client: Client,
        plan: Plan,
        cache_tokens: int,
        wants_twins: Callable[[], Awaitable[Sequence[str]]],
        rank: int | None = None,
        *,
        last_sweep: int = 0,
        shards: int = 1,
    ) -> None:
        """One of the `shards` sends the sentinels, and the traffic of all pays for them."""
        self._shards = shards
        self._client = client
        self._plan = plan
        self._rank = rank
        self._wants_twins = wants_twins
        self._hot = range(plan.spec.types.hot)
        self._cold = range(plan.spec.types.hot, plan.spec.types.count)
        self._rotation = cycle(self._cold)
        self._sweep = last_sweep
        self._budget = SweepBudget()
        self._allowance = TwinAllowance(cache_tokens)
        self._twin_tokens: dict[int, int] = {}  # what a twin of each type would compute
        self._baseline_tokens = 0
        self._late_share: float | None = None
        self._refused_twins = False
        self._unanswered: dict[int, str] = {}  # the types of which no sentinel was answered, and why

    async def take_baseline(self, advance: Callable[[int, int], None] = lambda *_: None) -> None:
        """One request at a time, before any traffic has had a chance to damage the cache."""
        types = (*self._cold, *list(self._hot) * _BASELINE_REPEATS)
        for done, index in enumerate(types, 1):
            await self._send_sentinels(index)
            advance(done, len(types))
        await self._send_twin(0)  # shows a cache that is wrong from the start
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
                await self._run_sweep([*self._hot, *islice(self._rotation, cold_per_sweep)], ends_at)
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
        if self._unanswered:
            index, error = next(iter(self._unanswered.items()))
            notes.append(
                f"Types with no baseline, since none of their sentinels was answered: {len(self._unanswered):,}, "
                f"such as {self._plan.type_names[index]} ({error})."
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
                await self._send_twin(self._plan.type_names.index(name))

    async def _send_sentinels(self, index: int) -> None:
        records = await self._send_all(index, Role.SENTINEL, None)
        answered = [record for record in records if not record.error]
        if records and not answered:
            self._unanswered[index] = records[0].error or ""
        elif records:
            self._unanswered.pop(index, None)
        if answered and index not in self._twin_tokens and not _has_failed(records[-1]):
            # A twin computes the whole document once, then what each further question computes here.
            cold_start = (answered[0].prompt_tokens or 0) + (answered[0].output_tokens or 0)
            self._twin_tokens[index] = cold_start + sum(map(computed_tokens, answered[1:]))

    async def _send_twin(self, index: int) -> None:
        if (tokens := self._twin_tokens.get(index)) is None:
            return
        if not self._allowance.allows(tokens, self._all_tokens):
            self._refused_twins = True
            return
        await self._send_all(index, Role.TWIN, new_salt())
        self._allowance.add(tokens, self._all_tokens)

    async def _send_all(self, index: int, role: Role, salt: str | None) -> list[RequestRecord]:
        records: list[RequestRecord] = []
        for prompt in self._plan.sentinels(index):
            if salt and all(record.error for record in records):
                prompt = replace(prompt, cacheable_share=0.0)
            records.append(
                await self._client.send(prompt, role, sweep=self._sweep, cache_salt=salt, rank=self._rank)
            )
            if _has_failed(records[-1]):
                break
        return records


def _has_failed(record: RequestRecord) -> bool:
    """A user's own prompt that is refused says nothing of the next one."""
    return record.error is not None and not record.error.startswith(REFUSED)
