"""Each type's levels of acceptance length: its baselines as the detector holds them, its sentinels, and their twins."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from alh.analysis.verdict import TypeSummary
from alh.batch import Requests
from alh.outlets.exporter.families import family
from alh.outlets.exporter.type_labels import TypeLabels
from alh.records import Role


class _Twins:
    """A sweep counts once it is whole, since prompts differ too much for a part to be compared with all."""

    def __init__(self) -> None:
        self.prompts: set[float] = set()
        self.acceptance_length: float | None = None
        self._sweep = -1.0
        self._counts: dict[float, tuple[float, float]] = {}

    def add(self, sweep: float, prompt: float, steps: float, accepted: float) -> None:
        if sweep != self._sweep:
            self._sweep, self._counts = sweep, {}
        self._counts[prompt] = steps, accepted
        if self._counts.keys() >= self.prompts:
            all_steps, all_accepted = map(sum, zip(*self._counts.values(), strict=True))
            self.acceptance_length = 1 + all_accepted / all_steps


class LevelMetrics:
    def __init__(self, labels: TypeLabels) -> None:
        self._labels = labels
        self._twins: defaultdict[str, _Twins] = defaultdict(_Twins)
        self._summaries: Mapping[str, TypeSummary] = {}

    def add(self, requests: Requests) -> None:
        is_fixed = (requests.role == Role.SENTINEL) | (requests.role == Role.TWIN)
        r = requests[is_fixed & (requests.spec_steps > 0) & (requests.accepted_tokens >= 0)]
        for row, name in enumerate(r.prompt_type):
            self._labels.count(name, r.timestamp[row])
            if r.role[row] == Role.SENTINEL:
                self._twins[name].prompts.add(r.prompt_id[row])
            else:
                self._twins[name].add(
                    r.sweep[row], r.prompt_id[row], r.spec_steps[row], r.accepted_tokens[row]
                )

    def show(self, summaries: Mapping[str, TypeSummary]) -> None:
        self._summaries = summaries

    def families(self) -> Iterator[Metric]:
        summaries = self._summaries.items()
        yield self._by_type(
            "alh_sentinel_baseline_acceptance_length",
            "Acceptance length of the type's sentinels before any traffic.",
            {name: summary.sentinel_baseline for name, summary in summaries},
        )
        yield self._by_type(
            "alh_sentinel_acceptance_length",
            "Acceptance length of the type's sentinels in their last sweep.",
            {name: summary.sentinel_current for name, summary in summaries},
        )
        yield self._by_type(
            "alh_twin_acceptance_length",
            "Acceptance length of the same prompts when they were last sent under a new cache salt.",
            {name: twins.acceptance_length for name, twins in self._twins.items()},
        )

    def _by_type(self, name: str, text: str, values: Mapping[str, float | None]) -> Metric:
        labelled = ((self._labels.of(type_name), value) for type_name, value in values.items())
        return family(name, text, ["prompt_type"], (([label], value) for label, value in labelled if label))
