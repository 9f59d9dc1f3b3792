"""Decides which prompt types get series of their own, so that a log with a type for each user cannot flood Prometheus."""

from collections import Counter

from alh.outlets.labels import label_value, with_checksum

OTHER = "(other)"
MAX_TYPES = 200
_ADMITTED_ON_SIGHT = 100
_REQUESTS_TO_EARN_A_PLACE = 100
_MAX_CANDIDATES = 10_000
_IDLE_S = 24 * 3600.0


class TypeLabels:
    """Half of the places go to whoever comes first. The rest are kept for types that prove busy."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._seen_at: dict[str, float] = {}
        self._candidates: Counter[str] = Counter()

    def of(self, name: str) -> str | None:
        return self._labels.get(name)

    def count(self, name: str, now: float) -> str:
        """The label for one more request of this type."""
        if name not in self._labels:
            if not self._earns_a_place(name):
                return OTHER
            self._labels[name] = with_checksum(name) if name in (OTHER, "") else label_value(name)
        self._seen_at[name] = now
        return self._labels[name]

    def retire_idle(self, now: float) -> list[str]:
        """Where places are scarce, frees those of types that were not seen for a day, and returns their labels."""
        if len(self._labels) < _ADMITTED_ON_SIGHT:
            return []
        idle = [name for name, seen_at in self._seen_at.items() if now - seen_at > _IDLE_S]
        for name in idle:
            del self._seen_at[name]
        return [self._labels.pop(name) for name in idle]

    def _earns_a_place(self, name: str) -> bool:
        if len(self._labels) < _ADMITTED_ON_SIGHT:
            return True
        if len(self._candidates) >= _MAX_CANDIDATES:
            self._candidates.clear()
        self._candidates[name] += 1
        return len(self._labels) < MAX_TYPES and self._candidates[name] >= _REQUESTS_TO_EARN_A_PLACE
