"""Each type's reference levels of acceptance length: its early traffic, and what the detector has of its sentinels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import Metric

from alh.exporter.families import family
from alh.exporter.type_labels import OTHER
from alh.model.batch import Objects, Requests
from alh.model.records import Role
from alh.model.verdict import SentinelLevels

EARLY_REQUESTS = 100


class LevelMetrics:
    def __init__(self) -> None:
        # Each request's verify steps, and the draft tokens accepted in them.
        self._early: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        self._sentinel_failed: dict[str, bool] = {}

    def add(self, labels: Objects, r: Requests) -> None:
        sent = (labels != OTHER) & r.has_role(Role.SENTINEL)
        self._sentinel_failed.update(zip(labels[sent], map(bool, r.error[sent]), strict=True))
        usable = (labels != OTHER) & r.has_role(Role.TRAFFIC) & r.ok & r.has_drafts
        for label, steps, accepted in zip(
            labels[usable], r.spec_steps[usable].tolist(), r.accepted_tokens[usable].tolist(), strict=True
        ):
            if len(early := self._early[label]) < EARLY_REQUESTS:
                early.append((steps, accepted))

    def forget(self, labels: Iterable[str]) -> None:
        for label in labels:
            self._early.pop(label, None)
            self._sentinel_failed.pop(label, None)

    def families(self, sentinels: Mapping[str, SentinelLevels]) -> Iterator[Metric]:
        yield _by_type(
            "alh_baseline_acceptance_length",
            f"Acceptance length of the type's first {EARLY_REQUESTS} requests.",
            {
                label: 1 + sum(accepted for _, accepted in early) / sum(steps for steps, _ in early)
                for label, early in self._early.items()
                if len(early) == EARLY_REQUESTS
            },
        )
        yield _by_type(
            "alh_sentinel_baseline_acceptance_length",
            "Acceptance length of the type's sentinels when their baseline was taken.",
            {label: levels.baseline for label, levels in sentinels.items()},
        )
        yield _by_type(
            "alh_sentinel_acceptance_length",
            "Acceptance length of the type's sentinels when they were last sent.",
            # Until a later round, that was at their baseline.
            {label: levels.current or levels.baseline for label, levels in sentinels.items()},
        )
        yield _by_type(
            "alh_twin_acceptance_length",
            "Acceptance length of the same prompts when they were last sent under a new cache salt.",
            {label: levels.fresh_twin for label, levels in sentinels.items()},
        )
        yield _by_type(
            "alh_sentinel_failing", "Whether the type's last sentinel got an error.", self._sentinel_failed
        )


def _by_type(name: str, text: str, values: Mapping[str, float | None]) -> Metric:
    return family(name, text, ["prompt_type"], (([label], value) for label, value in values.items()))
