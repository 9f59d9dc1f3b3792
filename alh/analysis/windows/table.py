"""An array with one column for each key, in bounded memory however many keys there are."""

from collections.abc import Hashable, Sequence
from itertools import repeat
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from alh.model.batch import Floats

Ints = NDArray[np.intp]
_Key = TypeVar("_Key", bound=Hashable)

MAX_KEYS = 2048  # bounds memory, and the time of a scan
_LEAST_TO_DISPLACE = 3  # observations at once; keys that are each seen once would only churn the table
_ACTIVITY_KEPT = 0.99  # at each addition


class Table(Generic[_Key]):
    """When it is full, a busy newcomer takes the column of the least active key, and others are left out."""

    def __init__(self, *shape: int) -> None:
        self.keys: list[_Key] = []
        self.index: dict[_Key, int] = {}
        self.overflowed = False
        self._cells = np.zeros((*shape, 0))
        self._activity = np.zeros(0)

    @property
    def cells(self) -> Floats:
        return self._cells[..., : len(self.keys)]

    def add(self, keys: Sequence[_Key], amounts: Floats, at: int | None = None) -> Ints:
        """Add `amounts`, whose first row counts observations, to `cells` or `cells[at]`.

        Returns each key's column, or -1 where it was left out.
        """
        kept = columns = self.find(keys)
        if columns.min() < 0:
            self._admit(keys, amounts[0], columns)
            kept, amounts = columns[columns >= 0], amounts[:, columns >= 0]
        target = self._cells if at is None else self._cells[at]
        target[:, kept] += amounts
        self._activity *= _ACTIVITY_KEPT
        self._activity[kept] += amounts[0]
        return columns

    def find(self, keys: Sequence[_Key]) -> Ints:
        return np.fromiter(map(self.index.get, keys, repeat(-1)), dtype=np.intp, count=len(keys))

    def _admit(self, keys: Sequence[_Key], counts: Floats, columns: Ints) -> None:
        newcomers = np.flatnonzero((columns < 0) & (counts > 0))
        room = MAX_KEYS - len(self.keys)
        for position in newcomers[:room]:
            columns[position] = self.index[keys[position]] = len(self.keys)
            self.keys.append(keys[position])
        if (lacking := len(self.keys) - self._cells.shape[-1]) > 0:
            spare = np.zeros((*self._cells.shape[:-1], min(lacking + len(self.keys) // 2, room)))
            self._cells = np.concatenate([self._cells, spare], axis=-1)
            self._activity = np.append(self._activity, np.zeros(spare.shape[-1]))
        waiting = newcomers[room:]
        self.overflowed |= len(waiting) > 0
        if len(waiting := waiting[counts[waiting] >= _LEAST_TO_DISPLACE]):
            activity = self._activity[:MAX_KEYS].copy()
            activity[columns[columns >= 0]] = np.inf
            for position, column in zip(waiting, np.argsort(activity, kind="stable"), strict=False):
                if activity[column] < counts[position]:
                    del self.index[self.keys[column]]
                    self.keys[column] = keys[position]
                    columns[position] = self.index[keys[position]] = int(column)
                    self._cells[..., column] = self._activity[column] = 0


def ratio(above: NDArray[Any], below: NDArray[Any], otherwise: float = 0.0) -> Floats:
    """`above / below`, and `otherwise` where `below` is not positive."""
    quotient: Floats = np.full(np.broadcast(above, below).shape, otherwise)
    np.divide(above, below, out=quotient, where=below > 0)
    return quotient


def number(items: Sequence[_Key]) -> tuple[list[_Key], Ints]:
    """The distinct items in order of appearance, and each item's place among them."""
    places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    return list(places), np.fromiter(map(places.__getitem__, items), dtype=np.intp, count=len(items))


def sum_by(codes: Ints, amounts: Floats) -> Floats:
    """Sums over the last axis, for each of the codes that `number` gave."""
    order = np.argsort(codes, kind="stable")
    firsts = codes[order].searchsorted(np.arange(codes.max() + 1))
    return np.add.reduceat(amounts[..., order], firsts, axis=-1)
