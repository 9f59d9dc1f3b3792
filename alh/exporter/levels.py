"""Each type's reference levels of acceptance length: its early traffic, its sentinels, and their fresh twins."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client.core import Metric

from alh.exporter.families import family
from alh.exporter.type_labels import OTHER
from alh.model.batch import Objects, Requests
from alh.model.records import Role

EARLY_REQUESTS = 100
_MAX_PROMPTS = 1000

Counts = tuple[float, float]  # verify steps, and the draft tokens accepted in them


def _pooled(counts: Collection[Counts]) -> float:
    return 1 + sum(accepted for _, accepted in counts) / sum(steps for steps, _ in counts)


@dataclass
class _Levels:
    early: list[Counts] = field(default_factory=list)
    # The newest reading of each fixed prompt.
    first_sweep: dict[float, Counts] = field(default_factory=dict)
    sentinels: dict[float, Counts] = field(default_factory=dict)
    twins: dict[float, Counts] = field(default_factory=dict)
    sentinel_failed: bool | None = None

    def add(self, role: Role, sweep: float, prompt: float, counts: Counts) -> None:
        if role == Role.TRAFFIC and len(self.early) < EARLY_REQUESTS:
            self.early.append(counts)
        elif role == Role.TWIN and prompt in self.sentinels:
            self.twins[prompt] = counts
        elif role == Role.SENTINEL and 0 <= prompt < _MAX_PROMPTS:
            self.sentinels[prompt] = counts
            if sweep == 0:
                self.first_sweep[prompt] = counts

    def of_early_traffic(self) -> float | None:
        return _pooled(self.early) if len(self.early) == EARLY_REQUESTS else None

    def of_all_prompts(self, readings: dict[float, Counts]) -> float | None:
        """Prompts differ too much for some of them to be compared with all."""
        return _pooled(readings.values()) if readings and len(readings) == len(self.sentinels) else None


class LevelMetrics:
    def __init__(self) -> None:
        self._types: defaultdict[str, _Levels] = defaultdict(_Levels)

    def add(self, labels: Objects, requests: Requests) -> None:
        sent = (labels != OTHER) & (requests.role == Role.SENTINEL)
        for label, error in zip(labels[sent].tolist(), requests.error[sent].tolist(), strict=True):
            self._types[label].sentinel_failed = bool(error)
        usable = (labels != OTHER) & requests.ok & requests.has_drafts
        r = requests[usable]
        columns = labels[usable], r.role, r.sweep, r.prompt_id, r.spec_steps, r.accepted_tokens
        for label, role, sweep, prompt, steps, accepted in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            self._types[label].add(role, sweep, prompt, (steps, accepted))

    def forget(self, labels: Iterable[str]) -> None:
        for label in labels:
            self._types.pop(label, None)

    def families(self) -> Iterator[Metric]:
        yield self._by_type(
            "alh_baseline_acceptance_length",
            f"Acceptance length of the type's first {EARLY_REQUESTS} requests.",
            _Levels.of_early_traffic,
        )
        yield self._by_type(
            "alh_sentinel_baseline_acceptance_length",
            "Acceptance length of the type's sentinels when their baseline was taken.",
            lambda levels: levels.of_all_prompts(levels.first_sweep),
        )
        yield self._by_type(
            "alh_sentinel_acceptance_length",
            "Acceptance length of the type's sentinels when they were last sent.",
            lambda levels: levels.of_all_prompts(levels.sentinels),
        )
        yield self._by_type(
            "alh_twin_acceptance_length",
            "Acceptance length of the same prompts when they were last sent under a new cache salt.",
            lambda levels: levels.of_all_prompts(levels.twins),
        )
        yield self._by_type(
            "alh_sentinel_failing",
            "Whether the type's last sentinel got an error.",
            lambda levels: levels.sentinel_failed,
        )

    def _by_type(self, name: str, text: str, level: Callable[[_Levels], float | None]) -> Metric:
        samples = (([label], level(levels)) for label, levels in self._types.items())
        return family(name, text, ["prompt_type"], samples)
