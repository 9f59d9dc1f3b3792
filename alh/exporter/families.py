"""Builds prometheus-client's metric families. An unknown value is a missing sample, never a zero."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from alh.model.batch import Floats

Samples = Iterable[tuple[Sequence[str], float | None]]


def family(name: str, text: str, labels: Sequence[str], samples: Samples) -> Metric:
    """A counter if the name ends in `_total`, and otherwise a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(name, text, labels=labels)
    for values, value in samples:
        if value is not None and math.isfinite(value):
            metric.add_metric(values, float(value))
    return metric


def single(name: str, text: str, value: float | None) -> Metric:
    return family(name, text, (), [((), value)])


class Histogram:
    """Takes a column at a time. Six buckets to a decade cover both the canary and a 30K-token prefill."""

    def __init__(self, name: str, text: str, decades: range) -> None:
        self._name, self._text = name, text
        self._bounds = [float(f"{step}e{decade}") for decade in decades for step in (1, 1.5, 2, 3, 5, 7)]
        self._counts = np.zeros(len(self._bounds) + 1)
        self._sum = 0.0

    def add(self, values: Floats) -> None:
        values = values[np.isfinite(values) & (values >= 0)]
        self._counts += np.bincount(np.searchsorted(self._bounds, values), minlength=len(self._counts))
        self._sum += float(values.sum())

    def family(self) -> Metric:
        metric = HistogramMetricFamily(self._name, self._text)
        if self._counts.any():
            bounds = map(floatToGoString, [*self._bounds, math.inf])
            metric.add_metric((), list(zip(bounds, self._counts.cumsum().tolist(), strict=True)), self._sum)
        return metric
