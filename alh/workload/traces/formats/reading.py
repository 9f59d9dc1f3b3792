"""What the readers of all formats share: the settings that they follow, and what they have to tell the user."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from alh.workload.traces.rows import TraceSettings

Fields = Mapping[str, Any]  # a row as its file has it

_MOST_NAMES = 12
_Row = TypeVar("_Row")


@dataclass
class Reading:
    settings: TraceSettings
    rows: int = 0  # in the pass that began last. A row may be a conversation of many requests
    unit_ms: float = 1000.0  # of the numbers in `timestamp`
    _remarks: dict[str, None] = field(default_factory=dict)
    _unsent: dict[str, None] = field(default_factory=dict)

    def counted(self, rows: Iterable[_Row]) -> Iterator[_Row]:
        self.rows = 0
        for row in rows:
            self.rows += 1
            yield row

    def remark(self, text: str) -> None:
        self._remarks[text] = None

    def leave_out(self, names: Iterable[str]) -> None:
        for name in names:
            if name and len(self._unsent) < _MOST_NAMES:
                self._unsent[f"{name!r:.40}"] = None

    @property
    def notes(self) -> list[str]:
        unsent = f"These fields are no part of a request, and are not sent: {', '.join(self._unsent)}."
        return [*self._remarks, *([unsent] if self._unsent else [])]
