"""Where a live run's records go: to the store first, then to the detector, so that a replay sees the same.

Both work on a thread of their own. A commit or a look takes tens of milliseconds, and a slow disk far longer;
on the event loop that would send requests late, and be counted in the server's latency.
"""

import asyncio
import gc
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

from alh.analysis.detector import Detector
from alh.model.batch import Batch
from alh.model.records import Record
from alh.model.verdict import Finding, Verdict
from alh.report.live import LiveDisplay
from alh.run.outlets import Outlets
from alh.store.run import RunWriter

_MOST_QUEUED = 20  # batches; past that the load waits for the disk, so that memory stays bounded
_SWITCH_INTERVAL_S = 50e-6


@dataclass(frozen=True)
class _Judged:
    batch: Batch
    open_alerts: list[Finding]


class Recorder:
    def __init__(self, writer: RunWriter, detector: Detector, display: LiveDisplay, outlets: Outlets) -> None:
        self._writer = writer
        self._detector = detector
        self._display = display
        self._outlets = outlets
        self._pending: list[Record] = []
        self._worker = ThreadPoolExecutor(1, "alh-recorder")
        self._queued: deque[Future[_Judged]] = deque()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(_short_interpreter_pauses())
        self._stack.enter_context(self._worker)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, record: Record) -> None:
        self._pending.append(record)

    def report(self) -> None:
        """Hands over what has been added, and passes on what came of earlier calls. Raises what they raised."""
        self._hand_over()
        self._pass_on(leaving=_MOST_QUEUED)

    def flush(self) -> None:
        """Returns once every record is stored and judged."""
        self._hand_over()
        self._pass_on(leaving=0)

    async def wants_twins(self) -> list[str]:
        self._hand_over()
        return await asyncio.wrap_future(self._worker.submit(self._detector.wants_twins))

    def finish(self) -> Verdict:
        self.flush()
        verdict = self._detector.verdict()
        self._outlets.finish(verdict)
        return verdict

    def _hand_over(self) -> None:
        if self._pending:
            records, self._pending = self._pending, []
            self._queued.append(self._worker.submit(self._store_and_judge, records))

    def _store_and_judge(self, records: list[Record]) -> _Judged:
        self._writer.append(records)
        batch = Batch.of(records)
        for finding in self._detector.feed(batch):
            self._display.alert(finding)
        self._display.update(self._detector.verdict)
        self._outlets.update(self._detector.verdict)
        return _Judged(batch, self._detector.open_alerts())

    def _pass_on(self, leaving: int) -> None:
        while self._queued and (self._queued[0].done() or len(self._queued) > leaving):
            judged = self._queued.popleft().result()
            self._outlets.observe(judged.batch)
            self._outlets.follow(judged.open_alerts)


@contextmanager
def _short_interpreter_pauses() -> Iterator[None]:
    """By default the loop waits 5 ms for the GIL at every callback, and a full collection walks every import."""
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(usual_s)
