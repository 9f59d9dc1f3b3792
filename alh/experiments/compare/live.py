"""Compares servers that are all up at once. They take short turns, so that a noisy machine favours none."""

from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace

import msgspec

from alh.errors import StartInterruptedError
from alh.experiments.bench import Bench, Stretch, load_name, loads_of, open_bench, run_benches, with_load
from alh.experiments.compare.arms import Arms
from alh.experiments.compare.page import page_of
from alh.experiments.compare.result import ArmAtLoad, Comparison, compare_at, conclude, is_decided
from alh.experiments.measured import Measured
from alh.experiments.trial import claim_empty_folder, slug, trial_folder
from alh.model.policy import Policy
from alh.model.verdict import Signal
from alh.report.live import LiveDisplay
from alh.report.page_files import write_page
from alh.soak.options import SoakOptions
from alh.workload.spec import Arrivals

ARM_S = 24.0
_TURNS = 12
_MOST_LOOKS = 3  # an unclear outcome earns as many turns again
_LEAST_REQUESTS = 4  # in a turn
_REQUESTS_PER_CLIENT = 3
_LATENCIES = (Signal.TIME_TO_FIRST_TOKEN, Signal.TIME_PER_OUTPUT_TOKEN)


def compare_live(
    options: SoakOptions, arms: Arms, rates: Sequence[float], clients: Sequence[int], display: LiveDisplay
) -> Comparison:
    """`options.duration_s` is the least traffic that the first arm gets at each load."""
    loads = loads_of(options, rates, clients) or [options]
    turns = _Turns(loads[-1], arms, display)
    with claim_empty_folder(options.out):
        ending = run_benches(turns.run(loads), display)
        if len(turns.benches) < len(arms):
            raise StartInterruptedError("interrupted before the engines were ready")
        comparison = conclude(turns.results, turns.policy, options.seed, turns.notes(), ending)
        display.phase(f"the comparison's report is {write_page(options.out, page_of(comparison))}")
    return comparison


class _Turns:
    def __init__(self, options: SoakOptions, arms: Arms, display: LiveDisplay) -> None:
        self.benches: list[Bench] = []
        self.results: list[ArmAtLoad] = []
        self.policy = Policy()
        self._options = options
        self._arms = arms
        self._folders = [trial_folder(options.out, number, name) for number, name in enumerate(arms, 1)]
        self._display = display

    def notes(self) -> list[str]:
        notes = [
            f"`{name}`: {each}"
            for name, bench in zip(self._arms, self.benches, strict=True)
            for each in bench.notices
        ]
        if len(models := dict.fromkeys(bench.info.model for bench in self.benches)) > 1:
            notes.append(f"The arms serve different models: {', '.join(models)}.")
        return notes

    async def run(self, loads: Sequence[SoakOptions]) -> None:
        async with AsyncExitStack() as stack:
            # One after another, since vLLM sizes its cache by the memory that is free as it starts.
            for (name, target), folder in zip(self._arms.items(), self._folders, strict=True):
                self._display.phase(f"arm {len(self.benches) + 1} of {len(self._arms)}: {name}")
                plan = self.benches[0].plan if self.benches else None
                opening = open_bench(replace(self._options, target=target, out=folder), self._display, plan)
                self.benches.append(await stack.enter_async_context(opening))
            # A workload lets latency only warn for fear of a noisy machine, which the turns cancel.
            policy = self._options.spec(self.benches[0].info.model).policy
            warn_only = tuple(signal for signal in policy.warn_only if signal not in _LATENCIES)
            self.policy = msgspec.structs.replace(policy, warn_only=warn_only)
            for bench in self.benches:
                await bench.warm_up(self._display)
            for load in loads:
                arrivals = with_load(self.benches[0].plan.spec.arrivals, load.rate, load.clients)
                self.results += await self._compare_at(arrivals, self.policy.false_alarm_rate / len(loads))

    async def _compare_at(self, arrivals: Arrivals, alpha: float) -> list[ArmAtLoad]:
        load = load_name(arrivals)
        folders = [folder / slug(load) for folder in self._folders]
        self._display.phase(f"taking turns at {load}")
        requests = await self._rehearse(arrivals)
        for look in range(1, _MOST_LOOKS + 1):
            with ExitStack() as stack:
                for bench, folder in zip(self.benches, folders, strict=True):
                    stack.enter_context(bench.recording(folder, arrivals))
                for turn in range((look - 1) * _TURNS, look * _TURNS):
                    stretch = Stretch(arrivals, requests, seed=self._options.seed + turn)
                    # Back and forth, so that a steady change of the machine falls on all alike.
                    for bench in self.benches[:: -1 if turn % 2 else 1]:
                        await bench.send(stretch)
            runs = [Measured.read(folder) for folder in folders]
            arms = compare_at(load, list(self._arms), runs, self.policy, look * _TURNS, alpha / _MOST_LOOKS)
            if look == _MOST_LOOKS or all(is_decided(arm, self.policy) for arm in arms):
                break
            self._display.phase("it is too noisy to tell yet, so the turns go on")
        return arms

    async def _rehearse(self, arrivals: Arrivals) -> int:
        """A turn that is not counted, in which kernels are compiled. Returns how many requests fill one."""
        first, *others = self.benches
        least = max(_LEAST_REQUESTS, _REQUESTS_PER_CLIENT * (arrivals.clients or 0))
        stretch = Stretch(arrivals, least, self._options.duration_s / _TURNS)
        for _ in range(2):  # the first may have been slowed by compiling
            sent = await first.send(stretch)
            for bench in others:
                await bench.send(Stretch(arrivals, sent.requests))
        return sent.requests
