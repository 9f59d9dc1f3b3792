"""How far a soak has come. It is a fold over the records, so a stored run gives what the live one knew."""

from alh.model.batch import Batch
from alh.model.records import Event, EventKind, Pulse, Record, RequestRecord, Role
from alh.sentinels.sentinel_set import Baselines

_STOPS_TRAFFIC = (EventKind.TRAFFIC_ENDED, EventKind.INTERRUPTED, EventKind.ENGINE_EXITED)


class SoakProgress:
    def __init__(self) -> None:
        self.traffic_s = 0.0  # of the plan's time, which stands still while nothing runs
        self.traffic_began = self.traffic_ended = self.finished = False
        self.frontier = 0  # no request from this number on has a record
        self.round = 0  # of sentinels
        self.baselines = Baselines()  # which the sender of sentinels keeps up
        self.crashes = 0
        self._settled = bytearray()  # a bit for each request that has a record
        self._counted_until: float | None = None

    def is_settled(self, number: int) -> bool:
        return number < self.frontier and bool(self._settled[number // 8] >> number % 8 & 1)

    def take(self, record: Record) -> None:
        match record:
            case RequestRecord(role=Role.TRAFFIC | Role.UNSENT, prompt_id=int(number)):
                self.settle(number)
            case RequestRecord(sweep=int(sweep)):
                self.round = max(self.round, sweep)
            case Pulse():
                self._count_time(record.observed_at)
            case Event():
                self._take_event(record)

    def recall(self, batch: Batch) -> None:
        requests = batch.requests
        for number in requests.prompt_id[requests.has_role(Role.TRAFFIC) | requests.has_role(Role.UNSENT)]:
            self.settle(int(number))
        answered = requests.has_role(Role.SENTINEL) & requests.ok
        for name, number, sweep in zip(
            requests.prompt_type[answered],
            requests.prompt_id[answered],
            requests.sweep[answered],
            strict=True,
        ):
            self.baselines.add(name, int(number), int(sweep))
        self.round = int(requests.sweep.max(where=requests.sweep > 0, initial=self.round))
        moments: list[Pulse | Event] = [*batch.pulses, *batch.events]
        for record in sorted(moments, key=lambda record: record.observed_at):
            self.take(record)

    def settle(self, number: int) -> None:
        if number >= self.frontier:
            self.frontier = number + 1
            self._settled += bytes(number // 8 + 1 - len(self._settled))
        self._settled[number // 8] |= 1 << number % 8

    def _take_event(self, event: Event) -> None:
        if event.kind is EventKind.TRAFFIC_STARTED:
            self.traffic_began, self._counted_until = True, event.observed_at
        elif event.kind in _STOPS_TRAFFIC:
            self._count_time(event.observed_at)
            self._counted_until = None
        elif event.kind is EventKind.RESUMED:
            self._counted_until = None  # a kill leaves no event; the last pulse stands for it
        self.traffic_ended |= event.kind is EventKind.TRAFFIC_ENDED
        self.finished |= event.kind is EventKind.FINISHED
        self.crashes += event.kind is EventKind.ENGINE_EXITED

    def _count_time(self, now: float) -> None:
        if self._counted_until is not None:
            self.traffic_s += now - self._counted_until
            self._counted_until = now
