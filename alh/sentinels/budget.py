"""What sentinels and twins may cost. Plain arithmetic on token counts."""

from collections import deque

EARLY_S = 1800.0
# Of the traffic's computed tokens. A short run needs evidence quickly; the later share leaves room under 5%
# for twins, whose cost is not known ahead.
_EARLY_SHARE = 0.25
_LATE_SHARE = 0.04
_TWIN_CACHE_SHARE = 0.05


class SweepBudget:
    """Traffic earns the tokens that sweeps spend. Nothing saved in the first half hour carries over."""

    def __init__(self) -> None:
        self._before_late: tuple[int, int] | None = None

    def allows(self, cost_tokens: int, elapsed_s: float, traffic_tokens: int, spent_tokens: int) -> bool:
        if elapsed_s < EARLY_S:
            return spent_tokens <= _EARLY_SHARE * traffic_tokens
        traffic_before, spent_before = self._before_late = self._before_late or (traffic_tokens, spent_tokens)
        return spent_tokens - spent_before + cost_tokens <= _LATE_SHARE * (traffic_tokens - traffic_before)

    def late_share(self, traffic_tokens: int, spent_tokens: int) -> float | None:
        """The share of the tokens computed after the first half hour that went to sentinels and twins."""
        if self._before_late is None:
            return None
        traffic, spent = traffic_tokens - self._before_late[0], spent_tokens - self._before_late[1]
        return spent / (traffic + spent) if traffic else None


class TwinAllowance:
    """Keeps twins to a twentieth of the cache, since their blocks evict the aged ones that are the evidence.

    Nothing uses a twin's blocks again, so an LRU cache has dropped them once it has taken in its own size.
    """

    def __init__(self, cache_tokens: int) -> None:
        self._cache_tokens = cache_tokens
        self._resident: deque[tuple[int, int]] = deque()  # (tokens computed in all by then, its tokens)
        self.peak_share = 0.0

    def allows(self, twin_tokens: int, computed_tokens: int) -> bool:
        return self._held(computed_tokens) + twin_tokens <= _TWIN_CACHE_SHARE * self._cache_tokens

    def add(self, twin_tokens: int, computed_tokens: int) -> None:
        self._resident.append((computed_tokens, twin_tokens))
        self.peak_share = max(self.peak_share, self._held(computed_tokens) / self._cache_tokens)

    def _held(self, computed_tokens: int) -> int:
        while self._resident and computed_tokens - self._resident[0][0] >= self._cache_tokens:
            self._resident.popleft()
        return sum(tokens for _, tokens in self._resident)
