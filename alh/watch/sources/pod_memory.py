"""A pod's memory, from cAdvisor. Its series share neither job nor instance with an engine's, only the pod."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from alh.watch.sources.prometheus_api import RangeSeries, one_of

_NAME = "container_memory_working_set_bytes"
_SCOPES = ("namespace", "cluster")  # in which a pod's name is unique
_PODS_PER_QUERY = 60  # so that the URL fits a proxy's 8 KiB
# cAdvisor dates each container's sample itself. In a shorter window some would be missing from the sum.
_LEAST_WINDOW_MS = 120_000


def memory_queries(engines: Iterable[RangeSeries], step_ms: int) -> Iterator[str]:
    """By name, since a cluster has far more containers than engines."""
    pods = sorted({series.metric["pod"] for series in engines if "pod" in series.metric})
    for start in range(0, len(pods), _PODS_PER_QUERY):
        matcher = one_of("pod", pods[start : start + _PODS_PER_QUERY])
        yield f'last_over_time({{__name__="{_NAME}",{matcher}}}[{max(step_ms, _LEAST_WINDOW_MS)}ms])'


class PodMemory:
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
