"""A request log of any length, in order of time. Each part is sorted by itself, and waits on disk to be merged."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from alh.errors import UsageError
from alh.logs.clocks import SLACK_S
from alh.logs.indirect import Columns
from alh.logs.request_log import goes_back, in_time_order, with_clocks_aligned
from alh.model.batch import Batch, Requests

_BATCH_REQUESTS = 20_000  # a merge holds one batch of every part
_IN_MEMORY_BYTES = 2**25


@dataclass(frozen=True)
class Part:
    file: IO[bytes]
    places: list[int]  # where each batch starts in the file
    first_at: float
    last_at: float
    shift_s: float = 0.0

    def batches(self) -> Iterator[Batch]:
        for place in self.places:
            self.file.seek(place)
            columns = pickle.load(self.file)
            for name in {"timestamp", "due_at"}.intersection(columns):
                columns[name] = columns[name] + self.shift_s
            yield Batch(Requests.from_columns(columns))


class SortedParts:
    def __init__(self) -> None:
        self.by_time: list[Part] = []
        self._by_place: (
            list[Part] | None
        ) = []  # dated by the file's order, while a few wrong clocks explain it
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115 - it lives as long as this
        weakref.finalize(self, self._file.close)

    def add(self, columns: Columns) -> None:
        """The next rows of the file, which are used up."""
        is_in_order = not goes_back(columns)
        aligned = None if is_in_order else with_clocks_aligned(columns)
        self.by_time.append(part := self._keep(columns))
        if self._by_place is None or not (is_in_order or aligned):
            self._by_place = None
            return
        part = self._keep(aligned) if aligned else part
        for last in self._by_place[-1:]:
            step_back_s = last.last_at + last.shift_s - part.first_at
            part = replace(part, shift_s=step_back_s if step_back_s > SLACK_S else 0.0)
        self._by_place.append(part)

    @property
    def as_written(self) -> list[Part]:
        """Empty unless its times go back, and a few wrong clocks would explain that."""
        return self._by_place if self._by_place and self._by_place != self.by_time else []

    def _keep(self, columns: Columns) -> Part:
        times, places = in_time_order(columns).observed_at, []
        try:
            self._file.seek(0, 2)
            for start in range(0, len(times), _BATCH_REQUESTS):
                places.append(self._file.tell())
                rows = {
                    name: np.array(cells[start : start + _BATCH_REQUESTS]) for name, cells in columns.items()
                }
                pickle.dump(rows, self._file)
            self._file.flush()
        except OSError as error:
            raise UsageError(
                f"cannot sort the log in the temporary folder: {error.strerror}; set TMPDIR"
            ) from None
        return Part(self._file, places, float(times[0]), float(times[-1]))
