"""Whether a run is whole, long enough, and delivered the load that it planned. If not, no signal can pass it."""

from collections.abc import Iterator

import numpy as np

from alh.analysis.run import Run
from alh.analysis.windows.tally import Sum
from alh.model.counters import MAX_ENGINES
from alh.model.records import Event, EventKind, Pulse, Record

_LEAST_QUEUE = 50  # requests; a burst may leave fewer waiting
_QUEUED_SHARE = 0.25  # of all the run's requests
_LEAST_STEADY_QUEUE = 15  # growth in every quarter is no burst, so less will do
_STEADY_QUEUED_SHARE = 0.02  # in a long run such a queue meets `max_in_flight` first
_LEAST_STEP = 0.1  # of its growth, in each quarter
_MOST_PULSES = 256  # kept, so that memory does not grow


class Completeness:
    def __init__(self, run: Run) -> None:
        self.unsent = 0
        self._run = run
        self._missing: list[str] = []  # what the records lack, in sentences
        self._unreadable: list[str] = []
        self._is_interrupted = False
        self._in_flight: list[int] = []  # evenly through the traffic
        self._pulses, self._stride, self._peak = 0, 1, 0

    def take(self, record: Record) -> None:
        match record:
            case Pulse() if not self._run.sentinels.loads.is_quiet:
                self._add_in_flight(record.in_flight)
            case Event(kind=EventKind.INTERRUPTED):
                self._is_interrupted = True
                self._run.finding_log.note(
                    "The run was interrupted; the verdict covers what was recorded.", "stops"
                )
            case Event(kind=EventKind.RESUMED):
                self._is_interrupted = False
                self._run.finding_log.note(record.message, "stops")
            case Event(kind=EventKind.INCOMPLETE):
                self._missing.append(record.message)
            case Event(kind=EventKind.LOG_UNREADABLE | EventKind.LOG_READABLE):
                self._unreadable = [record.message] if record.kind is EventKind.LOG_UNREADABLE else []

    def _add_in_flight(self, requests: int) -> None:
        self._peak = max(self._peak, requests)
        if self._pulses % self._stride == 0:
            self._in_flight.append(requests)
        self._pulses += 1
        if len(self._in_flight) > _MOST_PULSES:
            self._in_flight, self._stride = self._in_flight[::2], 2 * self._stride

    def gaps(self) -> Iterator[str]:
        """In sentences that say what to do, the gravest first."""
        run, ok = self._run, self._run.tally[Sum.OK]
        yield from self._missing + self._unreadable
        if run.front and not (run.is_soak or run.tally[Sum.SENT]):  # nothing shows the traffic
            yield run.front
        if self._is_interrupted:
            seen = f"there was no regression in {ok:,.0f} requests" if ok else "no traffic was answered"
            yield f"The run was interrupted; until then {seen}. `alh soak --resume` finishes it."
        yield from filter(None, [self.too_little(), self._shortfall()])
        if run.baseline_check and not run.baseline_check.compared:
            yield "Nothing in this run could be compared with the baseline run; run it as that one was run."
        if run.fleet.is_overfull:
            yield (
                f"There are more than {MAX_ENGINES:,} engines, and the later ones are not judged; "
                "share them among several watches."
            )

    def too_little(self) -> str | None:
        run, policy = self._run, self._run.policy
        sent, ok, scrapes = run.tally[Sum.SENT], run.tally[Sum.OK], run.fleet.active_scrapes
        if ok >= policy.min_requests or (run.watches_metrics and scrapes >= policy.min_active_scrapes):
            return None
        if run.watches_metrics and not sent:
            if not run.fleet.engines:
                return "No metrics could be read; check the address, and that the server is up."
            return (
                f"Scrapes that saw any work: {scrapes}; a verdict needs {policy.min_active_scrapes}, "
                "so watch for longer while the server has traffic."
            )
        needed = f"a verdict needs {policy.min_requests:,}"
        if not sent:
            return f"No request was recorded; {needed} successful ones, so check that there is traffic."
        if ok < sent:
            return (
                f"Only {ok:,.0f} of {sent:,.0f} requests succeeded; {needed}, so see why, or run for longer."
            )
        return f"Only {ok:,.0f} requests were recorded; {needed}, so run for longer."

    def _shortfall(self) -> str | None:
        sent, late = self._run.tally[Sum.SENT], self._run.tally[Sum.LATE]
        if (behind := (late + self.unsent) / max(sent + self.unsent, 1)) > self._run.policy.max_unsent_share:
            cause = "The server or alh" if self.unsent > late else "The load generator"
            return f"{cause} fell behind: {behind:.0%} of the requests were sent late or not at all. Lower the rate."
        # A closed loop has all its clients in flight from the start.
        grown = self._peak - self._in_flight[0] if self._in_flight else 0
        if grown > max(_LEAST_QUEUE, _QUEUED_SHARE * sent) or self._queue_grew_throughout(sent):
            return (
                f"The server did not keep up: {self._peak:,} requests were waiting at once, "
                f"in a run that completed {sent:,.0f}. Lower the rate, or run for longer."
            )
        return None

    def _queue_grew_throughout(self, sent: float) -> bool:
        """Up to its peak, since it drains when the time is up."""
        rising = self._in_flight[: int(np.argmax(self._in_flight or [0])) + 1]
        if len(rising) < max(8, len(self._in_flight) / 2):
            return False
        steps = np.diff([np.median(quarter) for quarter in np.array_split(np.array(rising), 4)])
        is_large = steps.sum() >= max(_LEAST_STEADY_QUEUE, _STEADY_QUEUED_SHARE * sent)
        return bool(is_large and (steps >= _LEAST_STEP * steps.sum()).all())
