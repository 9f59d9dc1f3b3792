"""Turns what a Prometheus has stored into the scrapes that alh would have made itself.

History and the present are read alike: the last sample of every series in each step of a range query.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from alh.model.records import Scrape
from alh.server.metrics import ENGINE_NAMES, PROCESS_NAMES, ReplicaSamples
from alh.watch.sources.options import PrometheusOptions
from alh.watch.sources.prometheus_api import PrometheusApi, QueryError, RangeSeries, one_of
from alh.watch.sources.targets import Labels, Targets, replica_name

_POD_MEMORY = "container_memory_working_set_bytes"
_SCOPES = ("namespace", "cluster")  # in which a pod's name is unique
_PODS_PER_QUERY = 60  # so that the URL fits a proxy's 8 KiB
# cAdvisor dates each container's sample itself. In a shorter window some would be missing from the sum.
_LEAST_WINDOW_MS = 120_000


def memory_queries(engines: Iterable[RangeSeries], step_ms: int) -> Iterator[str]:
    """By name, since a cluster has far more containers than engines."""
    pods = sorted({series.metric["pod"] for series in engines if "pod" in series.metric})
    for start in range(0, len(pods), _PODS_PER_QUERY):
        matcher = one_of("pod", pods[start : start + _PODS_PER_QUERY])
        yield f'last_over_time({{__name__="{_POD_MEMORY}",{matcher}}}[{max(step_ms, _LEAST_WINDOW_MS)}ms])'


class PodMemory:
    """A pod's memory, from cAdvisor. Its series share neither job nor instance with an engine's, only the pod."""

    def __init__(self) -> None:
        self._samples: defaultdict[tuple[str | None, float], list[tuple[Mapping[str, str], float]]] = (
            defaultdict(list)
        )

    def add(self, containers: Iterable[RangeSeries]) -> None:
        for series in containers:
            for at, text in series.values:
                if "pod" in series.metric and math.isfinite(value := float(text)):
                    self._samples[series.metric["pod"], at].append((series.metric, value))

    def bytes_of(self, engine: Mapping[str, str], at: float) -> float | None:
        """Of the pod that a series with these labels came from."""
        containers: dict[str, float] = {}
        for labels, value in self._samples.get((engine.get("pod"), at), ()):
            if all(
                labels[scope] == engine[scope] for scope in _SCOPES if scope in labels and scope in engine
            ):
                # Two jobs may scrape one container, and one that has restarted lingers beside its successor.
                name = labels.get("container", "")
                containers[name] = max(value, containers.get(name, 0.0))
        containers.pop("POD", None)  # the sandbox
        whole_pod = containers.pop("", None)
        return sum(containers.values()) if containers else whole_pod


@dataclass
class Step:
    scrapes: list[Scrape] = field(default_factory=list)
    engines: list[Labels] = field(default_factory=list)  # a series of each replica on each target
    ups: list[tuple[Labels, float]] = field(default_factory=list)
    has_engines: bool = False  # even if none was scraped within the step, which may be the shorter


async def read_steps(
    api: PrometheusApi, options: PrometheusOptions, targets: Targets, moments_ms: range
) -> dict[int, Step]:
    async def ask(query: str) -> list[RangeSeries]:
        return await api.query_range(query, moments_ms[0], moments_ms[-1], moments_ms.step)

    # A JSON string is a PromQL string too.
    labels = "".join(f",{name}={json.dumps(value, ensure_ascii=False)}" for name, value in options.match)
    # Prometheus 3 leaves out a window's first millisecond. Any shorter, and a target in step with it is never read.
    window = f"[{moments_ms.step}ms]"

    async def last_of(names: str, matchers: str) -> list[RangeSeries]:
        return await api.query_names(
            names, lambda name: f"last_over_time({{{name}{matchers}}}{window})", moments_ms
        )

    steps: defaultdict[int, Step] = defaultdict(Step)
    if series := await last_of(ENGINE_NAMES, labels):
        memory = PodMemory()
        for query in memory_queries(series, moments_ms.step):
            memory.add(await ask(query))
        others = await last_of(PROCESS_NAMES, _process_matchers(series, options))
        _add_scrapes(steps, series, others, options, memory)
    if len(steps) < len(moments_ms):
        # An instant selector finds a series until Prometheus marks it stale, however seldom it is scraped.
        for each in await api.query_names(
            ENGINE_NAMES, lambda name: f"count({{{name}{labels}}})", moments_ms
        ):
            for at, _ in each.values:
                steps[_ms(at)].has_engines = True
    if up_query := targets.query(series, window):
        for each in await ask(up_query):
            for at, value in each.values:
                steps[_ms(at)].ups.append((each.metric, float(value)))
    return {moment_ms: steps[moment_ms] for moment_ms in sorted({*moments_ms, *steps})}


def _process_matchers(engines: Iterable[RangeSeries], options: PrometheusOptions) -> str:
    """A label such as `model_name` is on the engine's series, and not on those of its process."""
    jobs = sorted({series.metric.get("job", "") for series in engines})
    matchers = [one_of("job", jobs), *(one_of(name, [value, ""]) for name, value in options.match)]
    return "".join(f",{matcher}" for matcher in matchers)


def _ms(seconds: float) -> int:
    return round(seconds * 1000)


def _add_scrapes(
    steps: defaultdict[int, Step],
    engines: Iterable[RangeSeries],
    processes: Iterable[RangeSeries],
    options: PrometheusOptions,
    memory: PodMemory,
) -> None:
    moments: defaultdict[tuple[float, str], defaultdict[str, ReplicaSamples]] = defaultdict(
        lambda: defaultdict(ReplicaSamples)
    )
    owners: defaultdict[tuple[float, str], dict[tuple[str, str], Labels]] = defaultdict(dict)
    for each in engines:
        labels = each.metric
        name, job = labels.get("__name__", ""), labels.get("job", "")
        if not (replica := replica_name(labels, options.replica_labels)):
            known = ", ".join(sorted(labels.keys() - {"__name__"}))
            problem = f"{name} has no label {options.replica_labels[0]}; give --replica-label one of: {known}"
            raise QueryError(problem, is_lasting=True)
        for at, value in each.values:
            moments[at, replica][job].add(name, labels, float(value))
            owners[at, replica][job, labels.get("instance", "")] = labels
    for each in processes:
        labels, job = each.metric, each.metric.get("job", "")
        replica = replica_name(labels, options.replica_labels)
        for at, value in each.values:
            if (job, labels.get("instance", "")) in owners.get((at, replica), ()):
                moments[at, replica][job].add(labels.get("__name__", ""), labels, float(value))
    for (at, replica), jobs in sorted(moments.items()):
        step, targets = steps[_ms(at)], owners[at, replica]
        pod_bytes = memory.bytes_of(targets[min(targets)], at)
        # A replica that two jobs scrape counts once.
        step.scrapes += (replace(s, pod_memory_bytes=pod_bytes) for s in jobs[min(jobs)].scrapes(at, replica))
        step.engines += targets.values()
        step.has_engines = True
