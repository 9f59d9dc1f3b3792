"""What sentinels and twins may cost: a share of the traffic in a soak, and so many tokens an hour in a watch."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Protocol

import msgspec

from alh.load.client import computed_tokens
from alh.model.counters import restarted_between, rises
from alh.model.records import RequestRecord, Role, Scrape
from alh.sentinels.sentinel_set import SentinelSet
from alh.server.metrics import read_counters
from alh.server.transport import Transport

BUDGETED = (Role.SENTINEL, Role.TWIN, Role.KNOWN_ANSWER)
EARLY_S = 1800.0
# Of the traffic's computed tokens. A short run needs evidence quickly; the later share leaves room under 5%
# for twins, whose cost is not known ahead.
_EARLY_SHARE = 0.25
_LATE_SHARE = 0.04
_TWIN_CACHE_SHARE = 0.05
_HOUR_S = 3600
_MINUTE_S = 60
_UNPACED_SHARE = 0.25  # of an hour's tokens, so that the first evidence comes quickly
_ROUND_SHARE = 0.5  # the rest is for twins and healing


class Budget(Protocol):
    def allows(self, tokens: int) -> bool:
        """Whether the engine may be made to compute so many now."""

    async def claim_twin(self, sentinels: SentinelSet, tokens: int | None) -> bool:
        """Whether a twin may be sent now. Its `tokens` are known once the set has been read."""


class ShareBudget:
    """Traffic earns the tokens that rounds spend. Nothing saved in the first half hour carries over."""

    def __init__(
        self, computed: Counter[Role], cache_tokens: int, shards: int = 1, knows_cache: bool = True
    ) -> None:
        """One of the `shards` sends the sentinels and counts `computed`, and the traffic of all pays for them."""
        self.twins = TwinAllowance(cache_tokens)
        self.refused_twins = False
        self.knows_cache = knows_cache
        self._computed = computed
        self._shards = shards
        self._baseline_tokens = 0
        self._before_late: tuple[int, int] | None = None

    @property
    def all_tokens(self) -> int:
        return self._computed.total() - self._computed[Role.TRAFFIC] + self._traffic_tokens

    @property
    def spent_tokens(self) -> int:
        return sum(self._computed[role] for role in BUDGETED) - self._baseline_tokens

    @property
    def _traffic_tokens(self) -> int:
        return self._computed[Role.TRAFFIC] * self._shards

    def end_baseline(self) -> None:
        self._baseline_tokens = self.spent_tokens

    def allows_round(self, cost_tokens: int, elapsed_s: float) -> bool:
        traffic, spent = self._traffic_tokens, self.spent_tokens
        if elapsed_s < EARLY_S:
            return spent <= _EARLY_SHARE * traffic
        traffic_before, spent_before = self._before_late = self._before_late or (traffic, spent)
        return spent - spent_before + cost_tokens <= _LATE_SHARE * (traffic - traffic_before)

    def allows(self, tokens: int) -> bool:
        return True  # a round is paid for whole

    async def claim_twin(self, sentinels: SentinelSet, tokens: int | None) -> bool:
        if tokens is None:
            return False
        # Against a guess its own size is left out, or a small workload would never get a twin.
        if is_allowed := self.twins.allows(tokens if self.knows_cache else 0, self.all_tokens):
            self.twins.add(tokens, self.all_tokens + tokens)
        self.refused_twins |= not is_allowed
        return is_allowed

    def late_share(self) -> float | None:
        """The share of the tokens computed after the first half hour that went to sentinels and twins."""
        if self._before_late is None:
            return None
        traffic, spent = self._traffic_tokens - self._before_late[0], self.spent_tokens - self._before_late[1]
        return spent / (traffic + spent) if traffic else None


class HourlySpending(msgspec.Struct):
    spent: dict[int, int] = {}  # tokens, by the minute's end in epoch seconds

    def add(self, tokens: int, now: float) -> None:
        minute = (int(now) // _MINUTE_S + 1) * _MINUTE_S
        self.spent = {at: count for at, count in self.spent.items() if now - at < _HOUR_S}
        self.spent[minute] = self.spent.get(minute, 0) + tokens

    def last_hour(self, now: float) -> int:
        return sum(count for at, count in self.spent.items() if now - at < _HOUR_S)

    def pause_s(self, round_tokens: int, tokens_per_hour: int, now: float) -> float:
        """After a round: long enough that the budget lasts the hour, and leaves no blind spell at its end."""
        if self.last_hour(now) < _UNPACED_SHARE * tokens_per_hour:
            return 0.0
        return _HOUR_S * round_tokens / (_ROUND_SHARE * tokens_per_hour)


class HourlyBudget:
    """For a replica whose traffic alh does not send: so many computed tokens in any hour."""

    def __init__(
        self,
        tokens_per_hour: int,
        spending: HourlySpending,
        cache_tokens: int,
        replica: Transport,
        complain: Callable[[str], None],
    ) -> None:
        """`cache_tokens` is 0 where the replica does not say."""
        self.tokens_per_hour = tokens_per_hour
        self._spending = spending
        self._cache_tokens = cache_tokens
        self._replica = replica
        self._complain = complain
        self._twins = TwinAllowance(cache_tokens)
        self._counters: Scrape | None = None
        self._server_tokens = 0

    def forget_twins(self) -> None:
        self._twins = TwinAllowance(self._cache_tokens)

    def allows(self, tokens: int) -> bool:
        if self._spending.last_hour(self._replica.clock.now()) + tokens <= self.tokens_per_hour:
            return True
        self._complain(f"some sentinels waited for the budget of {self.tokens_per_hour:,} tokens an hour")
        return False

    async def claim_twin(self, sentinels: SentinelSet, tokens: int | None) -> bool:
        if not self.allows(sentinels.cold_tokens()):
            return False
        # Its own size is left out, or a prefix that is large for the cache would never get a twin.
        if self._cache_tokens and not self._twins.allows(0, await self._read_server_tokens()):
            self._complain("some fresh twins waited, since earlier ones still held 5% of the cache")
            return False
        return True

    def spend(self, answer: RequestRecord) -> None:
        self._spending.add(tokens := computed_tokens(answer), self._replica.clock.now())
        if answer.role is Role.TWIN and self._cache_tokens:
            self._twins.add(tokens, self._server_tokens)

    async def _read_server_tokens(self) -> int:
        """Those that the replica has put in its cache, for all its clients. They push old twins out."""
        now = await read_counters(self._replica)
        if None not in (now.prompt_tokens, now.cache_hit_tokens, now.output_tokens):
            before, self._counters = self._counters or now, now
            if restarted_between(before, now):
                self.forget_twins()
            else:
                risen = Counter(rises(before, now))
                self._server_tokens += int(
                    risen["prompt_tokens"] - risen["cache_hit_tokens"] + risen["output_tokens"]
                )
        return self._server_tokens


class TwinAllowance:
    """Keeps twins to a twentieth of the cache, since their blocks evict the aged ones that are the evidence.

    Nothing uses a twin's blocks again, so an LRU cache has dropped them once it has taken in its own size.
    """

    def __init__(self, cache_tokens: int) -> None:
        self._cache_tokens = cache_tokens
        self._resident: deque[tuple[int, int]] = deque()  # (tokens computed in all by then, its tokens)
        self.peak_share = 0.0

    def allows(self, twin_tokens: int, all_tokens: int) -> bool:
        return self._held(all_tokens) + twin_tokens <= _TWIN_CACHE_SHARE * self._cache_tokens

    def add(self, twin_tokens: int, all_tokens: int) -> None:
        self._resident.append((all_tokens, twin_tokens))
        self.peak_share = max(self.peak_share, self._held(all_tokens) / self._cache_tokens)

    def _held(self, all_tokens: int) -> int:
        while self._resident and all_tokens - self._resident[0][0] >= self._cache_tokens:
            self._resident.popleft()
        return sum(tokens for _, tokens in self._resident)
