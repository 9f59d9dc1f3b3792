"""The report of an experiment: its verdict, tables and plots, in no format yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from alh.model.verdict import Verdict


@dataclass(frozen=True)
class Sheet:
    title: str
    rows: Sequence[Mapping[str, str]]  # each from a heading to its cell
    is_detail: bool = False  # folded away, and left out of the terminal

    @property
    def headings(self) -> list[str]:
        """Of the columns that have anything in them."""
        return [
            name for name in (self.rows[0] if self.rows else ()) if any(row[name] != "-" for row in self.rows)
        ]

    @property
    def cells(self) -> list[list[str]]:
        headings = self.headings
        return [[row[name] for name in headings] for row in self.rows]


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[tuple[float, float]]
    is_faint: bool = False


@dataclass(frozen=True)
class Plot:
    """Of something against the requests that were served each second."""

    title: str
    unit: str  # as a panel's
    curves: Sequence[Curve]
    capacity_rps: float | None = None


@dataclass(frozen=True)
class Page:
    command: str
    verdict: Verdict
    sheets: Sequence[Sheet]
    plots: Sequence[Plot]
    notes: Sequence[str]
