"""Notices when something that requests had, such as a column of counts, stops coming.

Each type is held to its own earlier share, so a new client that never sends it changes nothing.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from alh.analysis.windows.table import Table, ratio
from alh.analysis.windows.ticks import Tick
from alh.model.batch import Bools

_LEAST_SEEN = 10  # requests that had it, so that a stray one sets no habit
_ALWAYS = 0.95  # a few answers are too short to have it
# Requests that should have had it. Where only some clients send it, those may just have paused.
_LEAST_MISSING, _LEAST_MISSING_OF_SOME = 20, 100
_LEAST_PAST_GAP = 100  # a gap that closed still counts with so many requests...
_LEAST_PAST_SHARE = 0.02  # ...and this share of the type's


class _Row(IntEnum):
    REQUESTS = 0
    PRESENT = 1
    USUAL_SHARE = 2  # held while a gap is open
    EXPECTED = 3  # in the open gap
    SINCE_S = 4
    WORST = 5
    WORST_SINCE_S = 6


@dataclass(frozen=True)
class Gap:
    prompt_type: str | None  # None for all traffic
    since_s: float
    requests: int


class Presence:
    def __init__(self, remaining: float = 0.0) -> None:
        """What always came counts as stopped when no more than `remaining` of it is left."""
        self._remaining = remaining
        self._table: Table[str | None] = Table(len(_Row))

    def add(self, tick: Tick, asked: Bools, present: Bools) -> None:
        amounts = np.zeros((len(_Row), len(tick.names) + 1))
        amounts[:2, 1:] = tick.by_type(asked), tick.by_type(asked & present)
        amounts[:2, 0] = amounts[:2].sum(axis=1)
        columns = self._table.add([None, *tick.names], amounts)
        requests, have = amounts[:2, columns >= 0]
        if not requests.any():
            return
        cells = self._table.cells[:, columns[columns >= 0]]
        usual = cells[_Row.USUAL_SHARE]
        expected = usual * requests
        expected[0] = expected[1:].sum()
        in_gap = (have <= self._remaining * expected * (usual >= _ALWAYS)) & (usual > 0)
        cells[_Row.SINCE_S, cells[_Row.EXPECTED] == 0] = tick.start_s
        cells[_Row.EXPECTED] = in_gap * (cells[_Row.EXPECTED] + expected)
        worse = cells[_Row.EXPECTED] > cells[_Row.WORST]
        cells[_Row.WORST :, worse] = cells[_Row.EXPECTED : _Row.WORST, worse]
        shares = ratio(cells[_Row.PRESENT], cells[_Row.REQUESTS]) * (cells[_Row.PRESENT] >= _LEAST_SEEN)
        cells[_Row.USUAL_SHARE] = np.where(in_gap, usual, shares)
        self._table.cells[:, columns[columns >= 0]] = cells

    def was_seen(self, prompt_type: str | None = None) -> bool:
        column = self._table.index.get(prompt_type)
        return column is not None and bool(self._table.cells[_Row.PRESENT, column])

    def open_gaps(self) -> list[Gap]:
        return self._gaps(self._are_open(), _Row.EXPECTED, _Row.SINCE_S)

    def gaps(self) -> list[Gap]:
        """Those that are open, or else the long ones that have closed."""
        cells = self._table.cells
        long = cells[_Row.WORST] >= np.maximum(_LEAST_PAST_GAP, _LEAST_PAST_SHARE * cells[_Row.REQUESTS])
        return self.open_gaps() or self._gaps(long, _Row.WORST, _Row.WORST_SINCE_S)

    def _are_open(self) -> Bools:
        cells = self._table.cells
        least = np.where(cells[_Row.USUAL_SHARE] >= _ALWAYS, _LEAST_MISSING, _LEAST_MISSING_OF_SOME)
        return np.asarray(cells[_Row.EXPECTED] >= least)

    def _gaps(self, chosen: Bools, size: _Row, since: _Row) -> list[Gap]:
        """One in all traffic stands for those of its types."""
        cells, keys = self._table.cells, self._table.keys
        gaps = [Gap(keys[i], float(cells[since, i]), round(cells[size, i])) for i in np.flatnonzero(chosen)]
        return [gap for gap in gaps if gap.prompt_type is None] or gaps
