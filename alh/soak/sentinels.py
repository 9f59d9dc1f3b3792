"""When a soak sends its sentinels: a baseline before the traffic, rounds during it, and a last one after."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import cycle, islice

from alh.load.client import Client
from alh.probes.two_ways import TwoWays
from alh.sentinels.budget import BUDGETED, ShareBudget
from alh.sentinels.sender import SentinelSender, has_failed
from alh.sentinels.sentinel_set import SentinelSet
from alh.soak.progress import SoakProgress
from alh.soak.rechecks import Rechecks
from alh.workload.plan import Plan

_BASELINE_REPEATS = 2  # of hot types, so that the server's own noise can be measured
_SHORTEST_GAP_S = 10.0
_LONGEST_GAP_S = 300.0
_GAP_SHARE = 1 / 30  # of the time run so far
_BUDGET_POLL_S = 1.0
_REPEATED_LOOKS_S = 40.0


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
        knows_cache: bool = True,
        two_ways: TwoWays | None = None,
        wants_readings: Callable[[], Awaitable[Sequence[str]]] | None = None,
    ) -> None:
        progress, types = progress or SoakProgress(), plan.spec.types
        self._client = client
        self._plan = plan
        self._rank = rank
        self._two_ways = two_ways
        self._wants_readings = wants_readings
        self._places = {name: index for index, name in enumerate(plan.type_names)}
        self._hot, self._cold = plan.type_names[: types.hot], plan.type_names[types.hot : types.count]
        self._rotation = cycle(self._cold)
        self._round = progress.round
        self._baselines = progress.baselines
        self._budget = ShareBudget(client.computed_tokens, cache_tokens, shards, knows_cache)
        self._sender = SentinelSender(
            client,
            self._set,
            self._baselines,
            self._budget,
            wants_twins,
            is_patient=True,
            follow_up=Rechecks(client, rank).follow,
        )
        self._late_share: float | None = None
        self._lacking: dict[str, str] = {}  # the types whose baseline may get another try, and why

    async def take_baseline(self, advance: Callable[[int, int], None] = lambda *_: None) -> None:
        """One request at a time, before any traffic has had a chance to damage the cache."""
        turns = [(name, 1) for name in self._cold]
        turns += [(name, repeat + 1) for repeat in range(_BASELINE_REPEATS) for name in self._hot]
        for done, (name, readings) in enumerate(turns, 1):
            await self._add_to_baseline(name, 1 if name in self._lacking else readings)
            advance(done, len(turns))
        # Shows a cache that is wrong from the start.
        await self._sender.send_twin(self._set(self._plan.type_names[0]), 0)
        self._budget.end_baseline()

    async def send_rounds(self, starts_at: float, ends_at: float) -> None:
        clock, budget = self._client.clock, self._budget
        cold_per_round = min(self._plan.spec.sentinels.cold_types_per_sweep, len(self._cold))
        cost_tokens, due_at = 0, clock.now() + _SHORTEST_GAP_S
        while clock.now() + _BUDGET_POLL_S < ends_at:
            await clock.sleep_until(clock.now() + _BUDGET_POLL_S)
            elapsed_s, spent_tokens = clock.now() - starts_at, budget.spent_tokens
            if budget.allows_round(cost_tokens, elapsed_s) and clock.now() >= due_at:
                names = [*self._hot, *islice(self._rotation, cold_per_round)]
                late = await self._take_late_baselines(names, ends_at)
                self._round += 1
                await self._sender.send_round([n for n in names if n not in late], self._round, ends_at)
                if self._two_ways and clock.now() < ends_at:
                    await self._two_ways.ask_again()
                cost_tokens = budget.spent_tokens - spent_tokens
                due_at = clock.now() + min(max(_SHORTEST_GAP_S, elapsed_s * _GAP_SHARE), _LONGEST_GAP_S)

    async def close(self) -> None:
        """A last look at the hot types, with the server as quiet as it was for the baseline.

        On a GPU a quiet reading is worth many under load, so it is repeated where that narrows the bound.
        """
        self._late_share = self._budget.late_share()
        clock, names = self._client.clock, self._hot
        ends_at = clock.now() + _REPEATED_LOOKS_S
        while names:
            self._round += 1
            began_at = clock.now()
            is_whole = len(await self._sender.send_round(names, self._round)) == len(names)
            has_time = 2 * clock.now() - began_at < ends_at
            wanted = await self._wants_readings() if self._wants_readings and is_whole and has_time else ()
            names = [name for name in names if name in wanted]
        if self._two_ways:
            await self._two_ways.ask_again()

    def baseline_notes(self) -> list[str]:
        notes = []
        if unanswered := [name for name in self._lacking if not self._baselines.answers[name]]:
            notes.append(
                f"Types with no baseline yet, since none of their sentinels was answered: {len(unanswered):,}, "
                f"such as {unanswered[0]} ({self._lacking[unanswered[0]]})."
            )
        if self._budget.refused_twins:  # the baseline's is refused only if it is too large by itself
            tokens = self._sender.twin_tokens[self._plan.type_names[0]]
            notes.append(
                f"A fresh twin takes about {tokens:,} tokens, over 5% of the cache. Without twins an "
                "alert cannot say whether the cache is to blame; use shorter prompts, or `alh probe --workload` "
                "afterwards."
            )
        return notes

    def cost_note(self) -> str | None:
        tokens, budget = self._client.computed_tokens, self._budget
        if not (spent := sum(tokens[role] for role in BUDGETED)):
            return None
        late = "" if self._late_share is None else f", and {self._late_share:.1%} after the first half hour"
        refused = " Some twins were not sent, to stay under 5%." if budget.refused_twins else ""
        held = (
            f" Twins held at most {budget.twins.peak_share:.1%} of the cache." if budget.knows_cache else ""
        )
        return (
            f"Sentinels and twins took {spent / budget.all_tokens:.1%} of the {budget.all_tokens:,} tokens computed"
            f"{late}.{held}{refused}"
        )

    def _set(self, name: str) -> SentinelSet:
        """Written each time, since a workload may have thousands of types with long prompts."""
        return SentinelSet(name, self._plan.sentinels(self._places[name]), self._rank)

    async def _take_late_baselines(self, names: Sequence[str], ends_at: float) -> set[str]:
        """Returns the types that got answers, which a reading in the same round could tell nothing about."""
        late = set()
        for name in dict.fromkeys([*names, *self._lacking]):
            if self._client.clock.now() < ends_at and await self._add_to_baseline(name, 1):
                late.add(name)
                await self._sender.send_twin(self._set(name), 0)  # by now the cache may be damaged
        return late

    async def _add_to_baseline(self, name: str, readings: int) -> bool:
        """Says whether any prompt was answered."""
        records = await self._sender.add_to_baseline(sentinels := self._set(name), readings)
        errors = [record.error for record in records if record.error]
        if readings == 1:
            self._lacking.pop(name, None)
            if any(map(has_failed, records)) or 0 < len(errors) == len(sentinels.prompts):
                self._lacking[name] = errors[0]
        return len(errors) < len(records)
