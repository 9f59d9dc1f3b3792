"""Which of Prometheus's targets are engines, so that `up == 0` on one becomes a failed scrape."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from alh.model.records import Scrape
from alh.run.recorder import Recorder
from alh.watch.sources.options import PrometheusOptions
from alh.watch.sources.prometheus_api import RangeSeries, one_of

Labels = Mapping[str, str]
_Address = tuple[str, str]  # job and instance

_KEY = "prometheus targets"
_DOWN = "Prometheus cannot scrape it"
_NO_ENGINE = "it no longer has metrics of an engine"
_START_UP_S = 900.0  # for a new pod to pull its image and load its model
_LEFT_S = 300.0  # Prometheus's own limit on the age of a sample
_FIRST_ROUND_S = 60.0  # its default scrape interval, within which every target has shown


class _Target(msgspec.Struct):
    seen_at: float
    due_at: float  # from when it has to answer
    pod: str | None = None
    replicas: set[str] = set()  # that its engines' series belong to
    has_answered: bool = False


class _Known(msgspec.Struct):
    first_at: float = 0.0  # of the steps that showed a target
    last_at: float = 0.0
    resumed_at: float = 0.0
    jobs: dict[str, dict[str, _Target]] = {}  # those that have had an engine, and their targets by instance


def replica_name(labels: Labels, replica_labels: Sequence[str]) -> str:
    return "/".join(labels[label] for label in replica_labels if label in labels)


class Targets:
    def __init__(self, options: PrometheusOptions, recorder: Recorder) -> None:
        self._options = options
        self._state = recorder.state
        self._known = recorder.state.recall(_KEY, _Known) or _Known()

    def query(self, engines: Iterable[RangeSeries], window: str) -> str | None:
        """Without `--match`, whose labels may be on the engines' own series alone."""
        jobs = {*self._known.jobs, *(series.metric.get("job", "") for series in engines)}
        return f'last_over_time({{__name__="up",{one_of("job", sorted(jobs))}}}{window})' if jobs else None

    def step(
        self, at: float, step_s: float, engines: Iterable[Labels], ups: Iterable[tuple[Labels, float]]
    ) -> list[Scrape]:
        """Takes one step's series, and returns the failed scrapes that they show."""
        answering: defaultdict[_Address, set[str]] = defaultdict(set)
        for labels in engines:
            answering[_address(labels)].add(replica_name(labels, self._options.replica_labels))
        known = self._known
        for job, _ in answering:
            known.jobs.setdefault(job, {})
        # Of an address that passes from pod to pod within a step, the new pod comes last, and counts.
        listed = {
            _address(labels): (labels, value)
            for labels, value in sorted(ups, key=lambda up: self._is_new_pod(up[0]))
            if labels.get("job", "") in known.jobs and self._is_matched(labels)
        }
        if not (listed or answering):
            return []
        known.first_at = known.first_at or at
        if at - known.last_at > step_s + _LEFT_S:  # a gap in Prometheus's own records is no rollout
            known.resumed_at = at
        known.last_at = at
        for address, (labels, value) in listed.items():
            self._see(address, labels.get("pod"), at).has_answered |= value == 1
        for address, replicas in answering.items():
            self._see(address, None, at).replicas = replicas
        self._forget_departed(at)
        self._state.remember(_KEY, known)

        errors = dict(self._errors({a: up for a, up in listed.items() if a not in answering}, at))
        failed = sorted(errors.keys() - set().union(*answering.values()))  # another job may scrape it too
        return [Scrape(observed_at=at, source=name, error=errors[name]) for name in failed]

    def _is_matched(self, labels: Labels) -> bool:
        return all(labels.get(name, value) == value for name, value in self._options.match)

    def _is_new_pod(self, labels: Labels) -> bool:
        job, instance = _address(labels)
        target = self._known.jobs.get(job, {}).get(instance)
        return target is None or target.pod != labels.get("pod")

    def _see(self, address: _Address, pod: str | None, at: float) -> _Target:
        job, instance = address
        target = self._known.jobs[job].get(instance)
        if target is None or (pod and target.pod and pod != target.pod):
            is_newcomer = at >= self._known.first_at + _FIRST_ROUND_S
            target = self._known.jobs[job][instance] = _Target(at, at + _START_UP_S * is_newcomer)
        target.seen_at, target.pod = at, pod or target.pod
        return target

    def _errors(
        self, silent: Mapping[_Address, tuple[Labels, float]], at: float
    ) -> Iterator[tuple[str, str]]:
        """For each replica of the targets that gave no engine's series."""
        jobs = self._known.jobs
        # Where a job scrapes other programs too, a target that never answered may be one of those.
        mixed = {job for job in jobs if any(t.has_answered and not t.replicas for t in jobs[job].values())}
        for (job, instance), (labels, up) in silent.items():
            target = jobs[job][instance]
            for name in target.replicas:
                yield name, _NO_ENGINE if up else _DOWN
            if not (target.replicas or job in mixed) and at >= target.due_at:
                yield replica_name(labels, self._options.replica_labels) or instance, _DOWN

    def _forget_departed(self, at: float) -> None:
        for targets in self._known.jobs.values():
            for instance, target in list(targets.items()):
                if at - max(target.seen_at, self._known.resumed_at) > _LEFT_S:
                    del targets[instance]


def _address(labels: Labels) -> _Address:
    return labels.get("job", ""), labels.get("instance", "")
