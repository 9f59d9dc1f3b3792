"""The drafter overwrites another prompt's cached prefix (vLLM 0.10.1 to 0.22.1, as from 0.19).

It takes two slips. A request gets no lookahead slots on its first step, though the drafter runs in that
step. And the drafter reads block ids from a persistent table without minding where the request's row
ends, so it can find an id that an earlier occupant left there.
"""

from collections.abc import Sequence

from alh.engine.cache.groups import blocks_for
from alh.engine.cache.manager import CacheManager, Lease
from alh.engine.cache.pool import NULL_BLOCK
from alh.engine.drafter import DraftTables
from alh.engine.options import Limits
from alh.engine.request import Chunk, Request


class NoFirstLookahead(CacheManager):
    def allocate(self, lease: Lease, known_end: int, num_drafts: int, lookahead: int) -> bool:
        return super().allocate(lease, known_end, num_drafts, lookahead if lease.started else 0)


class PersistentTables(DraftTables):
    """A row for each request in the batch, kept from step to step and packed towards the top."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._rows: list[list[int]] = []
        self._occupants: list[Request | None] = []
        self._lengths: dict[Request, int] = {}

    def rows(self, chunks: Sequence[Chunk]) -> list[list[int]]:
        tables = dict(zip((chunk.request for chunk in chunks), super().rows(chunks), strict=True))
        for request in [request for request in self._lengths if request not in tables]:
            self._remove(request)
        for request, table in tables.items():
            if request not in self._lengths:
                self._add(request)
            self._row(request)[: len(table)] = table
            self._lengths[request] = len(table)
        self._condense()
        return [self._row(request) for request in tables]

    def _row(self, request: Request) -> list[int]:
        return self._rows[self._occupants.index(request)]

    def _remove(self, request: Request) -> None:
        length = self._lengths.pop(request)
        self._row(request)[:length] = [NULL_BLOCK] * length
        self._occupants[self._occupants.index(request)] = None

    def _add(self, request: Request) -> None:
        if None not in self._occupants:
            self._occupants.append(None)
            self._rows.append([NULL_BLOCK] * blocks_for(self._limits.max_model_len, self._limits.block_size))
        self._occupants[self._occupants.index(None)] = request

    def _condense(self) -> None:
        """Move the last requests into the gaps. The rows that they leave are not cleared."""
        for source in reversed(range(len(self._lengths), len(self._occupants))):
            if request := self._occupants[source]:
                gap, length = self._occupants.index(None), self._lengths[request]
                self._rows[gap][:length] = self._rows[source][:length]
                self._occupants[gap], self._occupants[source] = request, None
