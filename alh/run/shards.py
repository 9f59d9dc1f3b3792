"""The shards of one soak, read as the one run that they are slices of."""

import math
from collections.abc import Iterator, Sequence

from msgspec import ValidationError
from msgspec.structs import replace

from alh.analysis.wording import some_of
from alh.durations import format_duration
from alh.errors import UsageError
from alh.model.batch import Batch
from alh.model.records import Event, EventKind, Pulse, RunInfo, Scrape, Shard
from alh.run.inputs import Input, aligned, interleaved
from alh.store.run import StoredRun
from alh.workload.spec import with_new_defaults

_FRESH_PULSE_S = 3.0
_SCRAPER_GONE_S = 15.0  # three missed scrapes; also more than two machines' clocks should differ
_MOST_STAGGER_S = 5.0
_LEAST_OVERLAP = 0.5  # of the traffic's time


class Shards:
    """Each shard saw the whole server and its own requests. So requests add up, and the rest counts once."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        self.runs = sorted(runs, key=lambda run: _shard(run).index)
        self.info = self.runs[0].info
        self._refuse_strangers()
        self._pulses: dict[int, Pulse] = {}
        self._scrapers: dict[tuple[str, str], tuple[int, float]] = {}  # who read each last, and when
        self._sending: set[int] = set()

    def batches(self) -> Iterator[Batch]:
        self._pulses, self._scrapers, self._sending = {}, {}, set()
        for parts in aligned(self.runs):
            scrapes, pulses, events = [], [], []
            for place, record in _in_order(parts):
                if isinstance(record, Scrape):
                    scrapes.append(self._first_reading(place, record))
                elif isinstance(record, Pulse):
                    pulses.append(self._pulse_of_all(place, record))
                else:
                    events.append(self._event_of_all(place, record))
            requests = interleaved(list(parts.values())).requests
            yield Batch(requests, list(filter(None, scrapes)), pulses, list(filter(None, events)))

    def remarks(self) -> list[tuple[EventKind, str]]:
        """On the set of shards as a whole."""
        count, given = _shard(self.runs[0]).count, {_shard(run).index for run in self.runs}
        remarks = [(EventKind.NOTICE, f"Merged {len(given)} of {count} shards.")]
        if missing := [str(Shard(index, count)) for index in range(count) if index not in given]:
            remarks.append((EventKind.INCOMPLETE, f"Shards are missing: {some_of(missing)}."))
        if len({run.info.url for run in self.runs}) > 1:
            remarks.append(
                (EventKind.NOTICE, "The shards used different URLs; sentinels cover only shard 0's.")
            )
        starts = {str(_shard(run)): at for run in self.runs if (at := _traffic_start(run)) is not None}
        if starts and (stagger_s := max(starts.values()) - min(starts.values())) > _MOST_STAGGER_S:
            apart = stagger_s > (1 - _LEAST_OVERLAP) * self.info.duration_s
            first, last = min(starts, key=starts.__getitem__), max(starts, key=starts.__getitem__)
            effect = (
                "the server did not get the planned load" if apart else "the load was lower at either end"
            )
            remarks.append(
                (
                    EventKind.INCOMPLETE if apart else EventKind.NOTICE,
                    f"Shard {last} began {format_duration(stagger_s)} after shard {first}, so {effect}; "
                    "--wait-for starts them together.",
                )
            )
        return remarks

    def _refuse_strangers(self) -> None:
        first = self.runs[0]
        for before, run in zip(self.runs, self.runs[1:], strict=False):
            if _shard(run).count != _shard(first).count:
                difference: str | None = f"one is shard {_shard(run)} and the other {_shard(first)}"
            else:
                difference = _as_of_today(first).differs_from(_as_of_today(run))
            if difference:
                raise UsageError(
                    f"{run.folder} is not a shard of the same soak as {first.folder}: {difference}"
                )
            if _shard(run) == _shard(before):
                raise UsageError(
                    f"{before.folder} and {run.folder} are both shard {_shard(run)}; give one of them"
                )

    def _first_reading(self, place: int, scrape: Scrape) -> Scrape | None:
        """One shard's readings of an engine are followed until they stop; two machines' would be out of order."""
        if (url := self.runs[place].info.url) != self.info.url:
            scrape = replace(scrape, source=scrape.source or url)
        key = scrape.source, scrape.engine
        scraper, read_at = self._scrapers.get(key, (place, -math.inf))
        if scraper != place and scrape.observed_at < read_at + _SCRAPER_GONE_S:
            return None
        if scrape.error is None:
            self._scrapers[key] = place, scrape.observed_at
        return scrape

    def _pulse_of_all(self, place: int, pulse: Pulse) -> Pulse:
        self._pulses[place] = pulse
        fresh = [p for p in self._pulses.values() if p.observed_at > pulse.observed_at - _FRESH_PULSE_S]
        return replace(
            max(fresh, key=lambda p: p.silent_s),
            observed_at=pulse.observed_at,
            in_flight=sum(p.in_flight for p in fresh),
        )

    def _event_of_all(self, place: int, event: Event) -> Event | None:
        """The traffic lasts from the first shard's start to the last one's end."""
        match event.kind:
            case EventKind.TRAFFIC_STARTED:
                was_quiet = not self._sending
                self._sending.add(place)
                return event if was_quiet else None
            case EventKind.TRAFFIC_ENDED:
                self._sending.discard(place)
                return None if self._sending else event
            case EventKind.INTERRUPTED | EventKind.RESUMED:
                message = f"Shard {_shard(self.runs[place])}: {event.message}"
                return replace(event, kind=EventKind.NOTICE, message=message)
            case EventKind.FINISHED:
                return None
        return event


def shards_among(inputs: Sequence[Input]) -> Shards | None:
    """None if no input is a shard."""
    runs = [run for run in inputs if isinstance(run, StoredRun) and _shard(run).count > 1]
    if runs and (other := next((source for source in inputs if source not in runs), None)):
        raise UsageError(f"{other.path} is no shard, so it cannot be merged with shard {runs[0].folder}")
    return Shards(runs) if runs else None


def _shard(run: StoredRun) -> Shard:
    return run.info.shard or Shard()


def _as_of_today(run: StoredRun) -> RunInfo:
    """A shard that an earlier release stored lacks the settings that alh has gained since."""
    try:
        return replace(run.info, workload=with_new_defaults(run.info.workload))
    except ValidationError:  # a later release's, which is compared as it stands
        return run.info


def _traffic_start(run: StoredRun) -> float | None:
    return next((e.observed_at for e in run.events() if e.kind is EventKind.TRAFFIC_STARTED), None)


def _in_order(parts: dict[int, Batch]) -> list[tuple[int, Scrape | Pulse | Event]]:
    tagged: list[tuple[int, Scrape | Pulse | Event]] = []
    for place, batch in parts.items():
        for records in (batch.scrapes, batch.pulses, batch.events):
            tagged += ((place, record) for record in records)
    return sorted(tagged, key=lambda pair: pair[1].observed_at)
