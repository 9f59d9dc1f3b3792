"""Decides which prompt types get series of their own, so that a type for each user cannot flood Prometheus."""

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from alh.alerts.alert import label_value, with_checksum
from alh.model.batch import Objects

_Value = TypeVar("_Value")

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

    def assign(self, names: Objects, now: float) -> Objects:
        """The label for each of these requests."""
        for name, requests in Counter(names.tolist()).items():
            if name not in self._labels and self._earns_a_place(name, requests):
                self._labels[name] = with_checksum(name) if name in (OTHER, "") else label_value(name)
            if name in self._labels:
                self._seen_at[name] = now
        return np.array([self._labels.get(name, OTHER) for name in names], dtype=object)

    def by_label(self, by_name: Mapping[str, _Value]) -> dict[str, _Value]:
        """Of the types that have series of their own."""
        return {label: by_name[name] for name, label in self._labels.items() if name in by_name}

    def retire_idle(self, now: float) -> list[str]:
        """Where places are scarce, frees those of types not seen for a day, and returns their labels."""
        if len(self._labels) < _ADMITTED_ON_SIGHT:
            return []
        idle = [name for name, seen_at in self._seen_at.items() if now - seen_at > _IDLE_S]
        for name in idle:
            del self._seen_at[name]
        return [self._labels.pop(name) for name in idle]

    def _earns_a_place(self, name: str, requests: int) -> bool:
        if len(self._labels) < _ADMITTED_ON_SIGHT:
            return True
        if len(self._candidates) >= _MAX_CANDIDATES:
            self._candidates = Counter(dict(self._candidates.most_common(_MAX_CANDIDATES // 10)))
        self._candidates[name] += requests
        return len(self._labels) < MAX_TYPES and self._candidates[name] >= _REQUESTS_TO_EARN_A_PLACE
