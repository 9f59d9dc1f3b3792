"""What the HTML report draws, gathered in one pass and in memory that does not grow with the run.

Nothing here judges: alerts and their baselines come from the verdict.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import zip_longest

import numpy as np

from alh.analysis.windows.table import MAX_KEYS
from alh.model.batch import Batch, Floats, Requests
from alh.model.counters import LastScrapes, UnrecordedRestarts, rises
from alh.model.records import Event, Role, Scrape
from alh.report.bins import Bins

LATENCY_EDGES_S = np.geomspace(1e-5, 1e4, 901)  # 2.3% apart
_MOST_EVENTS = 100  # from each end of the run
_MOST_SWEEPS = 400
_MOST_RESTARTS = 50
_MOST_DRAFT_POSITIONS = 32


class Sums(Enum):
    """The rows of each, after the number of records. `(ACCEPTANCE, type)` is one type's."""

    ACCEPTANCE = auto()  # tokens yielded, steps
    HITS = auto()  # cached tokens, prompt tokens
    CACHEABLE = auto()  # cacheable tokens, prompt tokens
    EXPECTED_HITS = auto()  # tokens that a trace is sure to hit, prompt tokens
    REQUESTS = auto()  # failures
    UNSENT = auto()
    POSITIONS = auto()  # steps that accepted 0, 1, ... draft tokens
    IN_FLIGHT = auto()  # requests
    TREE_MEMORY = auto()  # bytes
    TTFT = auto()  # no first row: a histogram over `LATENCY_EDGES_S`
    TPOT = auto()  # the same
    SCRAPED_ACCEPTANCE = auto()  # tokens yielded, steps
    SCRAPED_HITS = auto()  # hit tokens, queried tokens
    SCRAPED_EXTERNAL_HITS = auto()  # tokens that another tier had, queried tokens
    SCRAPED_TTFT = auto()  # seconds, count
    SCRAPED_TPOT = auto()  # seconds, count
    SCRAPED_REQUESTS = auto()  # finished requests, seconds
    SCRAPED_FAILURES = auto()  # failed requests, seconds
    SCRAPED_QUEUE = auto()  # running, waiting
    SCRAPED_KV_USAGE = auto()  # share
    SCRAPED_MEMORY = auto()  # bytes
    POD_MEMORY = auto()  # bytes
    SCRAPES = auto()  # those that succeeded


@dataclass
class SentinelRound:
    """One type's sentinels, or their twins, in one round."""

    time_s: float
    prompts: set[float] = field(default_factory=set)
    steps: float = 0
    accepted: float = 0


class Timeline:
    def __init__(self) -> None:
        self.started_at: float | None = None
        self.bins = Bins()
        self.sweeps: dict[tuple[str, Role], dict[float, SentinelRound]] = {}
        self.restarts: list[Event] = []  # that are not among the events
        self.event_count = 0
        self._unrecorded = UnrecordedRestarts()
        self._type_requests: Counter[str] = Counter()  # of the types that have a table
        self._first_events: list[Event] = []
        self._last_events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self._last_scrapes = LastScrapes()

    @property
    def events(self) -> list[Event]:
        return [*self._first_events, *self._last_events]

    def feed(self, batch: Batch) -> None:
        requests = batch.requests
        if batch.is_empty:
            return
        start = self.started_at = batch.first_moment if self.started_at is None else self.started_at
        self.bins.extend_to(batch.last_moment - start)

        is_traffic, succeeded = requests.role == Role.TRAFFIC, requests.ok
        self.bins.add(Sums.REQUESTS, requests.timestamp[is_traffic] - start, ~succeeded[is_traffic])
        self.bins.add(Sums.UNSENT, requests.timestamp[requests.has_role(Role.UNSENT)] - start)
        self._add_traffic(requests[is_traffic & succeeded], start)
        self._add_sweeps(requests[(requests.sweep >= 0) & (requests.spec_steps > 0) & succeeded], start)
        scraped = np.array([(s.observed_at - start, s.error is None) for s in batch.scrapes], float)
        if len(scraped):
            self.bins.add(Sums.SCRAPES, scraped[:, 0], scraped[:, 1])
        self._add_scrapes([scrape for scrape in batch.scrapes if scrape.error is None], start)
        pulses = np.array([(p.observed_at, p.in_flight, p.engine_memory_bytes) for p in batch.pulses], float)
        if len(pulses):
            self.bins.add(Sums.IN_FLIGHT, pulses[:, 0] - start, pulses[:, 1])
            self.bins.add(Sums.TREE_MEMORY, pulses[:, 0] - start, pulses[:, 2])
        self.restarts += self._unrecorded.seen_in(batch)[: _MOST_RESTARTS - len(self.restarts)]
        for event in batch.events:
            (self._first_events if self.event_count < _MOST_EVENTS else self._last_events).append(event)
            self.event_count += 1

    def _add_traffic(self, traffic: Requests, start: float) -> None:
        times_s = traffic.observed_at - start
        steps = traffic.spec_steps
        yielded = np.where(steps > 0, steps + traffic.accepted_tokens, np.nan)
        self.bins.add(Sums.ACCEPTANCE, times_s, yielded, steps)
        rows_by_type: dict[str, list[int]] = {}
        for row, name in enumerate(traffic.prompt_type):
            rows_by_type.setdefault(name, []).append(row)
        for name, rows in rows_by_type.items():
            self._count_type(name, len(rows))
            self.bins.add((Sums.ACCEPTANCE, name), times_s[rows], yielded[rows], steps[rows])
        self.bins.add(Sums.HITS, times_s, traffic.cached_tokens, traffic.prompt_tokens)
        self.bins.add(Sums.CACHEABLE, times_s, traffic.cacheable_tokens, traffic.prompt_tokens)
        self.bins.add(Sums.EXPECTED_HITS, times_s, traffic.expected_hit_tokens, traffic.prompt_tokens)
        self._add_latencies(Sums.TTFT, times_s, traffic.queued_s + traffic.ttft_s)
        self._add_latencies(Sums.TPOT, times_s, traffic.time_per_token_s)
        counted = traffic.acceptance_histogram.astype(bool)
        positions = list(zip_longest(*traffic.acceptance_histogram[counted], fillvalue=0))
        self.bins.add(Sums.POSITIONS, times_s[counted], *positions[: _MOST_DRAFT_POSITIONS + 1])

    def _count_type(self, name: str, requests: int) -> None:
        """A followed log may have a type for each user. When there are too many, the quieter half go."""
        if name not in self._type_requests and len(self._type_requests) == MAX_KEYS:
            for quiet, _ in self._type_requests.most_common()[MAX_KEYS // 2 :]:
                del self._type_requests[quiet]
                self.bins.drop((Sums.ACCEPTANCE, quiet))
        self._type_requests[name] += requests

    def _add_latencies(self, table: Sums, times_s: Floats, latencies_s: Floats) -> None:
        known = latencies_s >= 0
        rows = np.digitize(latencies_s[known], LATENCY_EDGES_S[1:-1])
        self.bins.tally(table, times_s[known], rows, len(LATENCY_EDGES_S) - 1)

    def _add_sweeps(self, rows: Requests, start: float) -> None:
        for name, role, number, prompt, time_s, steps, accepted in zip(
            rows.prompt_type,
            rows.role,
            rows.sweep,
            rows.prompt_id,
            rows.observed_at - start,
            rows.spec_steps,
            rows.accepted_tokens,
            strict=True,
        ):
            sweeps = self.sweeps.setdefault((name, role), {})
            sweep = sweeps.setdefault(number, SentinelRound(time_s))
            if prompt in sweep.prompts:  # the first round repeats itself, to measure the server's noise
                continue
            sweep.prompts.add(prompt)
            sweep.steps += steps
            sweep.accepted += accepted
            if len(sweeps) > _MOST_SWEEPS:  # thin out where they lie closest, sparing the first and the last
                numbers = list(sweeps)
                del sweeps[numbers[1 + int(np.argmin(np.subtract(numbers[2:], numbers[:-2])))]]

    def _add_scrapes(self, scrapes: Sequence[Scrape], start: float) -> None:
        pairs = [(self._last_scrapes.swap(scrape), scrape) for scrape in scrapes]
        risen = [rises(*pair) for pair in pairs]
        seconds = [after.observed_at - before.observed_at for before, after in pairs]

        def read(name: str) -> Floats:
            return np.array([getattr(scrape, name) for scrape in scrapes], dtype=np.float64)

        def rise(name: str) -> Floats:
            return np.array([each.get(name) for each in risen], dtype=np.float64)

        add, times_s, steps = self.bins.add, read("observed_at") - start, rise("spec_steps")
        add(Sums.SCRAPED_ACCEPTANCE, times_s, steps + rise("accepted_tokens"), steps)
        add(Sums.SCRAPED_HITS, times_s, rise("cache_hit_tokens"), rise("cache_queried_tokens"))
        add(Sums.SCRAPED_EXTERNAL_HITS, times_s, rise("external_hit_tokens"), rise("cache_queried_tokens"))
        add(Sums.SCRAPED_TTFT, times_s, rise("ttft_sum_s"), rise("ttft_count"))
        add(Sums.SCRAPED_TPOT, times_s, rise("tpot_sum_s"), rise("tpot_count"))
        add(Sums.SCRAPED_REQUESTS, times_s, rise("finished_requests"), seconds)
        # A request that the engine fails may be answered with a 5xx too.
        failures = np.fmax(rise("failed_requests"), rise("http_server_errors"))
        add(Sums.SCRAPED_FAILURES, times_s, failures, seconds)
        add(Sums.SCRAPED_QUEUE, times_s, read("running"), read("waiting"))
        add(Sums.SCRAPED_KV_USAGE, times_s, read("kv_cache_usage"))
        add(Sums.SCRAPED_MEMORY, times_s, read("memory_bytes"))
        add(Sums.POD_MEMORY, times_s, read("pod_memory_bytes"))
