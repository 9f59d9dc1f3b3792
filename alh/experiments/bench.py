"""A server that stays up and warm while it is sent one stretch of load after another.

A soak's checks would take longer than a stretch does, so a bench sends traffic alone. Stretches are consecutive
parts of one plan: each has the same prefixes and fresh tails, and two benches that share a plan send the same prompts.
"""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import uvloop

from alh.launch.server import open_server
from alh.launch.target import Target
from alh.model.records import Event, EventKind, Record, RunInfo, Shard
from alh.model.verdict import Outcome
from alh.probes.caches import Warming
from alh.report.live import Forecast, LiveDisplay
from alh.run.fitting import Fit, fit_workload
from alh.run.recorder import short_interpreter_pauses
from alh.run.tasks import first_to_end, interruptible, restoring_signals
from alh.soak.expected_hits import ExpectedHits
from alh.soak.options import SoakOptions
from alh.soak.progress import SoakProgress
from alh.soak.run import describe
from alh.soak.scrapes import scrape
from alh.soak.traffic import Traffic, warm_up
from alh.soak.watchdog import Watchdog
from alh.store.run import RunWriter
from alh.workload.plan import Plan, Planned, offsets_s
from alh.workload.spec import Arrivals

INTERRUPTED = "It was interrupted."
_RECORDS_TO_A_WRITE = 5000  # so that a short stretch shares the machine with no disk work


class ServerLostError(Exception):
    """It exited or hung."""


class OutOfRequestsError(Exception):
    """The workload is a trace that has ended."""


@dataclass(frozen=True)
class Stretch:
    """It lasts until it has both `least_requests` and `least_s`, and then drains."""

    arrivals: Arrivals
    least_requests: int
    least_s: float = 0.0
    seed: int = 0  # of its arrival times


class Sent(NamedTuple):
    requests: int
    seconds: float
    busy_share: float  # of that time, in which the thread that sends was on a core


class Ending(NamedTuple):
    """What cut an experiment short."""

    outcome: Outcome
    message: str


def seed_for(target: Target, given: int | None) -> int:
    """A server that is up may still hold every prompt of the last experiment, tails and all."""
    if given is not None:
        return given
    return 0 if target.launches else secrets.randbelow(10**6)


def with_load(arrivals: Arrivals, rate: float | None = None, clients: int | None = None) -> Arrivals:
    """Another rate keeps the workload's pattern of arrivals."""
    changed = arrivals.overridden(rate, clients)
    if rate is None:
        return changed
    return msgspec.structs.replace(changed, pattern=arrivals.pattern, burstiness=arrivals.burstiness)


def load_name(arrivals: Arrivals) -> str:
    if arrivals.clients:
        return f"{arrivals.clients:,} client{'s' * (arrivals.clients > 1)}"
    return f"{_mean_rate(arrivals):.4g} requests/s" if arrivals.cycle else "the trace's own times"


def loads_of(options: SoakOptions, rates: Sequence[float], clients: Sequence[int]) -> list[SoakOptions]:
    """The options at each load, the lightest first. Making them checks them."""
    return [
        *(replace(options, rate=rate) for rate in sorted(set(rates))),
        *(replace(options, rate=max(rates, default=None), clients=count) for count in sorted(set(clients))),
    ]


def _mean_rate(arrivals: Arrivals) -> float:
    stages = arrivals.cycle
    return sum(stage.rate * stage.duration_s for stage in stages) / sum(stage.duration_s for stage in stages)


class Bench:
    def __init__(self, fit: Fit, info: RunInfo, notices: list[str]) -> None:
        self.plan = plan = fit.plan
        self.info = info
        self.notices = notices
        self._fit = fit
        self._sink: Callable[[Record], None] = _discard
        self._client = fit.client(lambda record: self._sink(record))
        self._requests = plan.requests()
        self._expected = ExpectedHits(
            self._client, plan, fit.survey.cache_tokens or plan.prefix_tokens, Warming()
        )
        self._taken = 0

    async def warm_up(self, display: LiveDisplay) -> None:
        display.phase(f"warming up the prompt types ({len(self.plan.type_names):,})")
        forecast = Forecast(display.phase, self._client.clock.now)
        await self._unless_lost(warm_up(self._client, self.plan, forecast.advance))

    @contextmanager
    def recording(self, folder: Path, arrivals: Arrivals) -> Iterator[None]:
        """What is sent in the block is stored as a run, which `analyze` and `export` read too."""
        # An experiment sizes its stretches for what it asks of them.
        policy = msgspec.structs.replace(self.plan.spec.policy, min_requests=1)
        workload = self.info.workload | msgspec.to_builtins({"arrivals": arrivals, "policy": policy})
        info = msgspec.structs.replace(self.info, started_at=self._client.clock.now(), workload=workload)
        pending: list[Record] = []
        writes: list[Future[None]] = []

        def keep(record: Record) -> None:
            pending.append(record)
            if len(pending) >= _RECORDS_TO_A_WRITE:
                write()

        def write() -> None:
            writes.append(writer.submit(store.append, pending.copy()))
            pending.clear()

        with RunWriter(folder, info) as store, ThreadPoolExecutor(1, "alh-store") as writer:
            self._sink = keep
            try:
                yield
                self._event(EventKind.FINISHED)
            finally:
                self._sink = _discard
                write()
            for each in writes:
                each.result()

    async def send(self, stretch: Stretch, is_settled: Callable[[Record], bool] = lambda _: False) -> Sent:
        """`is_settled` sees each record. Once it says so, `least_s` alone ends the stretch."""
        clock, sink, taken, settled = self._client.clock, self._sink, self._taken, False

        def follow(record: Record) -> None:
            nonlocal settled
            settled |= is_settled(record)
            sink(record)

        def is_over() -> bool:
            is_full = self._taken - taken >= stretch.least_requests and not stretch.arrivals.cycle
            return (is_full or settled) and clock.now() >= starts_at + stretch.least_s

        part = stretch.arrivals, self._planned(stretch, is_over)
        traffic = Traffic(self._client, self.plan, Shard(), SoakProgress(), self._expected, part)
        await scrape(self._client, sink)
        self._event(EventKind.TRAFFIC_STARTED)
        self._sink, starts_at, cpu_s = follow, clock.now(), time.thread_time()
        try:
            await self._unless_lost(traffic.send(starts_at, math.inf))
        finally:
            self._sink = sink
        seconds, cpu_s = clock.now() - starts_at, time.thread_time() - cpu_s
        self._event(EventKind.TRAFFIC_ENDED)
        await scrape(self._client, sink)
        return Sent(self._taken - taken, seconds, cpu_s / seconds)

    def _planned(self, stretch: Stretch, is_over: Callable[[], bool]) -> Iterator[Planned]:
        offsets = iter(_exact_offsets_s(stretch)) if stretch.arrivals.cycle else None
        first_s = None
        while not is_over():
            if (offset_s := next(offsets, None) if offsets else 0.0) is None:
                return
            if (planned := next(self._requests, None)) is None:
                raise OutOfRequestsError(
                    f"The trace ran out after {self._taken:,} requests; set `trace.loop`, or give a longer one."
                )
            if not stretch.arrivals.is_paced:
                first_s = (planned.offset_s or 0.0) if first_s is None else first_s
                offset_s = (planned.offset_s or 0.0) - first_s
            self._taken += 1
            yield msgspec.structs.replace(planned, offset_s=offset_s)

    async def _unless_lost(self, work: Coroutine[Any, Any, None]) -> None:
        async def watch() -> None:
            watchdog = Watchdog(self._client, self._fit.server.process, self.plan.spec.policy.stall_s)
            self._sink(event := await watchdog.until_server_is_lost())
            raise ServerLostError(event.message or "The server stopped giving tokens.")

        await first_to_end(work, watch())

    def _event(self, kind: EventKind) -> None:
        self._sink(Event(observed_at=self._client.clock.now(), kind=kind))


def _discard(_: Record) -> None:
    pass


def _exact_offsets_s(stretch: Stretch) -> list[float]:
    """Scaled to the rate asked for, which a few hundred random arrivals would miss by several percent."""
    rate = _mean_rate(stretch.arrivals)
    count = max(stretch.least_requests, math.ceil(rate * stretch.least_s))
    drawn = islice(offsets_s(with_load(stretch.arrivals, rate=1.0), stretch.seed), count + 1)
    first, *others, last = (offset or 0.0 for offset in drawn)
    return [(offset - first) / (last - first) * count / rate for offset in (first, *others)]


@asynccontextmanager
async def open_bench(
    options: SoakOptions, display: LiveDisplay, plan: Plan | None = None
) -> AsyncIterator[Bench]:
    """With another bench's `plan`, it sends that one's prompts, whatever would have fitted this server."""
    target = options.target
    if target.launches:
        options.out.mkdir(exist_ok=True)  # for the engine's log
    async with open_server(target, options.spec(target.model), options.out, display.phase) as server:
        patches, notices = server.plugin.confirm() if server.plugin else ((), [])
        fit = await fit_workload(server, plan.spec if plan else options.spec(server.model.id), options.seed)
        fit = replace(fit, plan=plan or fit.plan)
        info = describe(options, fit, patches)
        display.phase(f"{info.model} is ready at {info.url}; workload {info.workload_name}, seed {info.seed}")
        yield Bench(fit, info, [*notices, *fit.notices])


def run_benches(work: Coroutine[Any, Any, None], display: LiveDisplay) -> Ending | None:
    """Runs it on an event loop of its own, and says what cut it short, if anything did."""

    async def run() -> None:
        with interruptible():
            await work

    try:
        with restoring_signals(), short_interpreter_pauses(), display:
            uvloop.run(run())
    except asyncio.CancelledError:
        return Ending(Outcome.INCONCLUSIVE, INTERRUPTED)
    except OutOfRequestsError as error:
        return Ending(Outcome.INCONCLUSIVE, str(error))
    except ServerLostError as error:
        return Ending(Outcome.REGRESSION, str(error))
    return None
