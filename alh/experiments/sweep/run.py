"""Sends a sweep's steps, each of which drains before the next."""

from collections import Counter
from collections.abc import Callable, Sequence

from alh.errors import StartInterruptedError
from alh.experiments.bench import (
    Bench,
    Stretch,
    load_name,
    loads_of,
    open_bench,
    run_benches,
    with_load,
)
from alh.experiments.measured import Measured
from alh.experiments.sweep.result import Sweep, best_step, conclude, page_of
from alh.experiments.sweep.search import next_clients, next_rate
from alh.experiments.sweep.step import Step, judge_step
from alh.experiments.trial import claim_empty_folder, trial_folder
from alh.model.performance import Timing
from alh.model.records import Record, RequestRecord, Role
from alh.model.slo import Slo, parse_slos
from alh.model.verdict import Signal, Verdict
from alh.report.live import LiveDisplay
from alh.report.page_files import write_page
from alh.report.wording import rate
from alh.soak.options import SoakOptions
from alh.workload.spec import Arrivals

STEP_S = 10.0
_SCOUT_SHARE = 0.25  # of a step's time
_LEAST_REQUESTS = 20
_LEAST_SCOUT_REQUESTS = 10
_REQUESTS_PER_CLIENT = 3
_LEAST_LATENCIES = 5  # that a step lasts, so that most of it is spent at its full load
_TIMES_LEAST_SAMPLES = 2  # so that no single request decides a percentile
_WRONG_TEXT = "The text looks wrong, which a sweep does not judge; run a soak."


def sweep(
    options: SoakOptions, rates: Sequence[float], clients: Sequence[int], display: LiveDisplay
) -> Sweep:
    """`options.duration_s` is the least that a step lasts. With no rates or clients it searches."""
    loads = loads_of(options, rates, clients)
    sweeper = _Sweeper(loads[-1] if loads else options, display)
    with claim_empty_folder(options.out):
        ending = run_benches(sweeper.run(loads), display)
        if not sweeper.has_begun:
            raise StartInterruptedError("interrupted before the engine was ready")
        best = best_step(sweeper.steps)
        at_best = sweeper.verdicts[best.run] if best else None
        slos = [str(slo) for slo in sweeper.slos]
        result = conclude(sweeper.steps, sweeper.scouts, at_best, slos, options.seed, sweeper.notes, ending)
        display.phase(f"the sweep's report is {write_page(options.out, page_of(result))}")
    return result


class _Sweeper:
    def __init__(self, options: SoakOptions, display: LiveDisplay) -> None:
        self.steps: list[Step] = []
        self.scouts: list[Step] = []
        self.verdicts: dict[str, Verdict] = {}  # by a step's folder
        self.slos: list[Slo] = []
        self.notes: list[str] = []
        self.has_begun = False
        self._options = options
        self._display = display

    async def run(self, loads: Sequence[SoakOptions]) -> None:
        async with open_bench(self._options, self._display) as bench:
            self.has_begun, self.notes = True, bench.notices
            self.slos = parse_slos(bench.plan.spec.policy.slos)
            await bench.warm_up(self._display)
            for load in loads:
                self.steps.append(
                    await self._step(bench, with_load(bench.plan.spec.arrivals, load.rate, load.clients))
                )
            if not loads:
                await self._search(bench)

    async def _search(self, bench: Bench) -> None:
        own = bench.plan.spec.arrivals
        while clients := next_clients(self.scouts, own.max_in_flight):
            requests = max(_LEAST_SCOUT_REQUESTS, _REQUESTS_PER_CLIENT * clients)
            stretch = Stretch(
                with_load(own, clients=clients), requests, _SCOUT_SHARE * self._options.duration_s
            )
            self.scouts.append(scout := await self._send(bench, stretch, is_scout=True))
            if clients == 1 and not (scout.served_rps and _may_be_met(self.slos, scout)):
                self.steps, self.scouts = self.scouts, []
                return
        while rate_rps := next_rate(self.scouts, self.steps):
            self.steps.append(await self._step(bench, with_load(own, rate=rate_rps)))

    async def _step(self, bench: Bench, arrivals: Arrivals) -> Step:
        # A request has many gaps between chunks, but they come in runs, so they count as one sample.
        samples = max((_TIMES_LEAST_SAMPLES * slo.least_samples for slo in self.slos), default=0)
        requests = max(_LEAST_REQUESTS, samples, _REQUESTS_PER_CLIENT * (arrivals.clients or 0))
        latency_s = min((step.latency_s for step in (*self.scouts, *self.steps)), default=0)
        least_s = max(self._options.duration_s, _LEAST_LATENCIES * latency_s)
        return await self._send(bench, Stretch(arrivals, requests, least_s, self._options.seed))

    async def _send(self, bench: Bench, stretch: Stretch, is_scout: bool = False) -> Step:
        name, policy = load_name(stretch.arrivals), bench.plan.spec.policy
        folder = trial_folder(self._options.out, len(self.verdicts) + 1, name)
        is_searching = bool(self.scouts) and not is_scout
        with bench.recording(folder, stretch.arrivals):
            sent = await bench.send(
                stretch, _has_missed(self.slos if is_searching else [], stretch.least_requests)
            )
        measured = Measured.read(folder)
        step = judge_step(measured, stretch.arrivals, sent, policy, may_overload=not is_searching)
        self.verdicts[step.run] = measured.verdict
        wrong = [each.message for each in measured.verdict.findings if each.signal is Signal.OUTPUT]
        if wrong and not any(note.startswith(_WRONG_TEXT) for note in self.notes):
            self.notes.append(f"{_WRONG_TEXT} At {name}: {wrong[0]}")
        remarks = [step.client_limit, *([] if is_scout else step.problems)]
        self._display.phase(
            " ".join(filter(None, [f"at {name} it served {rate(step.served_rps)} a second.", *remarks]))
        )
        return step


def _may_be_met(slos: Sequence[Slo], alone: Step) -> bool:
    """Not if most requests miss a limit even one at a time. Load does not make a server quicker."""
    for slo in slos:
        times = alone.performance and alone.performance.of(slo.timing)
        if not times or (
            (slo.percentile or 50) >= 50 and min(times.p50, times.mean) > slo.limit_s and not alone.meets_slos
        ):
            return False
    return True


def _has_missed(slos: Sequence[Slo], requests: int) -> Callable[[Record], bool]:
    """Whether a percentile of so many requests is already past its limit, so that a slow step can end early."""
    misses: Counter[Slo] = Counter()

    def follow(record: Record) -> bool:
        if isinstance(record, RequestRecord) and record.role is Role.TRAFFIC and record.error is None:
            ttft_s, latency_s, tokens = (
                record.ttft_s or 0.0,
                record.latency_s or 0.0,
                record.output_tokens or 0,
            )
            times_s = {
                Timing.TTFT: ttft_s,
                Timing.LATENCY: latency_s,
                Timing.TIME_PER_OUTPUT_TOKEN: (latency_s - ttft_s) / (tokens - 1) if tokens > 1 else 0.0,
            }
            misses.update(
                slo for slo in slos if slo.percentile and times_s.get(slo.timing, 0.0) > slo.limit_s
            )
        return any(count > 1 + requests * (1 - (slo.percentile or 0) / 100) for slo, count in misses.items())

    return follow if slos else lambda _: False
