"""Preemptions per request, at like load. A steady rate is a choice of size, and only a note."""

from collections.abc import Iterator

from alh.analysis.checks.check import Check
from alh.analysis.coverage import not_applicable
from alh.analysis.run import Observation, Run
from alh.analysis.stats import measures
from alh.analysis.trend.engine_trends import EngineTrends
from alh.model.verdict import Coverage, Signal

_REQUESTS_IN_A_READING = 5  # so that one preempted request is not a reading


class Preemptions(Check):
    signal = Signal.PREEMPTIONS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._engines = EngineTrends(run, measures.preemptions(run.policy), _REQUESTS_IN_A_READING)

    def take(self, seen: Observation, now_s: float) -> None:
        self._engines.take(seen, now_s, "preemptions", "finished_requests")

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        self._engines.finish(now_s)
        fleet = self._run.fleet
        preempted, finished = fleet.totals.get("preemptions"), fleet.totals.get("finished_requests")
        if preempted and finished and preempted / finished >= self._policy.minimum_effect.preemptions:
            self._finding_log.note(
                f"The server preempted {preempted:,.0f} times in {finished:,.0f} requests."
            )
        if not fleet.engines:
            yield not_applicable(self.signal, "Only an engine's metrics show it.")
        yield from self._engines.coverage("Its metrics do not count preemptions.")
