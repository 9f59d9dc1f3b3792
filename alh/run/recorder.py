"""Where a live run's records go: to the store, then the detector, then the outlets, so a replay sees the same.

Storing and judging have a thread of their own. A commit or a scan takes tens of milliseconds, and a slow disk far
longer; on the event loop that would send requests late, and be counted in the server's latency.
"""

import asyncio
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, Protocol, Self, TypeVar, cast

import msgspec
from msgspec.structs import replace

from alh.alerts.alert import Subject
from alh.analysis.baseline import Baseline
from alh.analysis.detector import Detector
from alh.errors import UsageError
from alh.model.batch import Batch
from alh.model.error_kind import error_kind
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, Record
from alh.model.verdict import Finding, Verdict
from alh.report.live import LiveDisplay
from alh.run.outlets import Outlets
from alh.server.clock import Clock
from alh.store.run import RunWriter, StoredRun

_Value = TypeVar("_Value")
_OPEN = "open alerts"
_DELIVERED = "delivered alerts"
_THINNED = "Old requests were thinned out of the folder; counts made from it cover those that remain."
_EARLY_NOTES = 20
_REPLAY_RECORDS = 2000  # of each type; a second's work or so, which a signal has to wait for
_MOST_QUEUED = 20  # batches; past that the sources wait for the disk, so that memory stays bounded
_SWITCH_INTERVAL_S = 50e-6
_Answer = TypeVar("_Answer")


class State:
    """What a run remembers beside its records, such as its place in a log, so that a later process can go on.

    The recorder commits a value together with the records that were added before it, so no crash parts them.
    """

    def __init__(self, store: RunWriter) -> None:
        self.folder = store.folder
        self._saved = store.state()  # as JSON
        self._changed: dict[str, object] = {}

    def recall(self, key: str, kind: type[_Value]) -> _Value | None:
        if key in self._changed:
            return cast(_Value, self._changed[key])
        try:
            return msgspec.json.decode(self._saved[key], type=kind) if key in self._saved else None
        except msgspec.DecodeError as error:
            raise UsageError(f"cannot read the state {key!r} in {self.folder}: {error}") from None

    def remember(self, key: str, value: object) -> None:
        self._changed[key] = value

    def take_changes(self) -> dict[str, bytes]:
        """Encoded now, since their owners go on changing them while they wait for the disk."""
        changes = {key: msgspec.json.encode(value) for key, value in self._changed.items()}
        self._saved |= changes
        self._changed = {}
        return changes


class Source(Protocol):
    async def run(self, sink: "Recorder") -> None:
        """Adds records until it has no more, or is cancelled."""


class Follower(Protocol):
    """Sees every record of the run, whichever process made it."""

    def take(self, record: Record) -> None: ...

    def recall(self, batch: Batch) -> None: ...


@dataclass(frozen=True)
class _Judged:
    batch: Batch
    open_alerts: list[Finding]
    is_live: bool


class Recorder:
    """Until `go_live`, records are history: an alert that ends within it is announced to no one."""

    def __init__(
        self,
        store: RunWriter,
        outlets: Outlets,
        display: LiveDisplay,
        baseline: Baseline | None = None,
        follower: Follower | None = None,
    ) -> None:
        self.state = State(store)
        self.display = display
        self.clock: Clock | None = None  # dates events; None where the source's records bear its own times
        self.newest_at: float | None = None  # of the records that have been handed over
        self.open_alerts = self._recall_alerts(_OPEN)
        # Adds what another thread has queued. Just before each batch, so that none is older than the last.
        self.gather: Callable[[], None] = lambda: None
        self._store = store
        self._outlets = outlets
        self._follower = follower
        self._is_live = self._said_thinned = False
        self._pending: list[Record] = []
        self._early_notes: deque[str] = deque(maxlen=_EARLY_NOTES)  # with no record to date them by
        self._announced = self._delivered = _by_subject(self._recall_alerts(_DELIVERED))
        self._queued: deque[Future[_Judged]] = deque()
        self._stack = ExitStack()
        self._worker = ThreadPoolExecutor(1, "alh-recorder")
        # The worker's own:
        policy = msgspec.convert(store.info.workload["policy"], Policy)
        self._detector = Detector(policy, baseline, is_soak=store.info.is_soak)
        self._stored_alerts = self.open_alerts
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        self._stack.enter_context(short_interpreter_pauses())
        self._stack.enter_context(self._worker)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._stack:
            if failure is None:
                self._save_deliveries()  # which the outlets may have made as they closed
                for judging in self._queued:
                    judging.result()

    async def replay(self) -> None:
        """Goes on from the stored records, which outlast any change to the detector. No alert is sent again."""
        self._outlets.restore(self._delivered.values())
        for batch in StoredRun(self._store.folder).batches(_REPLAY_RECORDS):
            if not batch.is_empty:
                await self._ask(partial(self._detector.feed, batch))
                self._outlets.recall(batch)
                self.newest_at = batch.last_moment
                if self._follower:
                    self._follower.recall(batch)
        if self._store.info.is_soak:  # it keeps every record, so these are the alerts that it had
            self.open_alerts = self._detector.open_alerts()
            self._outlets.restore(self.open_alerts)
            self._announced = self._delivered | _by_subject(self.open_alerts)
        else:  # rolled-up records may not show quite what the full ones did
            self._detector.adopt(self.open_alerts)
        for finding in self.open_alerts:
            self.display.phase(f"still open: {finding.message}")

    def go_live(self) -> None:
        if not self._is_live:
            self._hand_over()
            self._is_live = True

    def begin_history(self) -> None:
        self._is_live = False

    def add(self, record: Record) -> None:
        self._pending.append(record)
        if self._follower:
            self._follower.take(record)

    def event(self, kind: EventKind, message: str = "", at: float | None = None) -> None:
        if at := at or (self.clock.now() if self.clock else self._newest_pending_at()):
            self.add(Event(observed_at=at, kind=kind, message=message))
        else:
            self._early_notes.append(message)

    def note(self, message: str, at: float | None = None, kind: EventKind = EventKind.NOTICE) -> None:
        """An event that is also shown at once."""
        self.display.notice(message)
        self.event(kind, message, at)

    async def keep_recording(self, every_s: float) -> NoReturn:
        """For sources that must not wait for the disk. `every_s` is what `kill -9` can lose."""
        while True:
            await asyncio.sleep(every_s)
            self._hand_over()
            self._publish(leaving=_MOST_QUEUED)

    async def flush(self) -> None:
        """Returns once every record so far is stored, judged and published."""
        self._hand_over()
        await self._ask(lambda: None)

    async def wants_twins(self) -> list[str]:
        self._hand_over()
        return await self._ask(self._detector.wants_twins)

    async def wants_readings(self) -> list[str]:
        self._hand_over()
        return await self._ask(self._detector.wants_readings)

    def verdict(self) -> Verdict:
        """For the end. It holds up the loop, so that no signal can cut it short."""
        self._hand_over()
        self._publish(leaving=0)
        verdict = self._detector.verdict()
        return replace(verdict, notes=[*self._early_notes, *verdict.notes])

    async def _ask(self, question: Callable[[], _Answer]) -> _Answer:
        """Of the worker, after all that it has been handed. Cancelling this loses none of that."""
        answer = await asyncio.wrap_future(self._worker.submit(question))
        self._publish(leaving=_MOST_QUEUED)
        return answer

    def _newest_pending_at(self) -> float | None:
        return max((record.observed_at for record in self._pending), default=self.newest_at)

    def _hand_over(self) -> None:
        self.gather()
        if self._pending:
            self.newest_at = max(self.newest_at or 0.0, self._newest_pending_at() or 0.0)
        records, self._pending = self._pending, []
        changes = self.state.take_changes()
        self._queued.append(self._worker.submit(self._store_and_judge, records, changes, self._is_live))

    def _store_and_judge(self, records: list[Record], state: dict[str, bytes], is_live: bool) -> _Judged:
        if self._failure:  # later state would pass over the records that were lost
            raise self._failure
        try:
            self._store.write(records)
            try:
                self._detector.feed(batch := Batch.of(records))
                # In the same transaction, or a crash could lose an alert whose cause is recorded only once.
                if (open_alerts := self._detector.open_alerts()) != self._stored_alerts:
                    self._stored_alerts, state[_OPEN] = open_alerts, msgspec.json.encode(open_alerts)
            finally:
                self._store.commit(state)
        except Exception as failure:
            self._failure = failure
            raise
        if is_live:
            self.display.update(self._detector.verdict)
            self._outlets.update(self._detector.verdict)
        return _Judged(batch, open_alerts, is_live)

    def _publish(self, leaving: int) -> None:
        """Passes on what the worker has judged, and raises what it raised."""
        while self._queued and (self._queued[0].done() or len(self._queued) > leaving):
            judged = self._queued.popleft().result()
            self.open_alerts = judged.open_alerts
            if not judged.batch.is_empty:
                (self._outlets.observe if judged.is_live else self._outlets.recall)(judged.batch)
            if self._store.dropped_traffic and not self._said_thinned:
                self._said_thinned = True
                self.note(_THINNED)
            if judged.is_live:
                self._announce()
                self._save_deliveries()

    def _announce(self) -> None:
        before, self._announced = self._announced, _by_subject(self.open_alerts)
        for subject, finding in before.items():
            if subject not in self._announced:
                self.display.phase(f"RESOLVED ({finding.signal}) {finding.message}")
        for subject, finding in self._announced.items():
            if subject not in before:
                self.display.alert(finding)
        self._outlets.follow(self.open_alerts)

    def _save_deliveries(self) -> None:
        """Only once the messages have left: after a crash, a second page is better than none."""
        if self._announced != self._delivered and not self._outlets.has_unsent_messages:
            self._delivered = self._announced
            self.state.remember(_DELIVERED, list(self._delivered.values()))
            self._hand_over()

    def _recall_alerts(self, key: str) -> list[Finding]:
        """Alerts that 0.1.0 stored may end in a server's own words, which must not be sent again."""
        findings = []
        for finding in self.state.recall(key, list[Finding]) or []:
            start, last, error = finding.message.partition(" The last: ")
            findings.append(replace(finding, message=start + last + error_kind(error)) if last else finding)
        return findings


def _by_subject(findings: Iterable[Finding]) -> dict[Subject, Finding]:
    return {Subject.of(finding): finding for finding in findings}


@contextmanager
def short_interpreter_pauses() -> Iterator[None]:
    """By default the loop waits 5 ms for the GIL at every callback, and a full collection walks every import."""
    usual_s = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(usual_s)
