"""When to scan. Looks cost time, so they come as fast as the evidence grows, and faster near an alert."""

from alh.analysis.windows.ticks import Span

_GROWTH = 0.16  # of the run so far
_LONGEST_WAIT_S = 1200.0
_FOLLOW_UPS = 1  # after an urgent scan, since a change seldom starts where a span does


class ScanSchedule:
    def __init__(self, enough_observations: float = 3000) -> None:
        self._enough_observations = enough_observations
        self.spans = 0
        self.nearness = 0.0  # how far the last scan got towards an alert, from 0 to 1
        self._looked_at_s = 0.0
        self._observations = self._observations_seen = 0.0
        self._follow_ups = 0

    def is_due(self, span: Span, observations: float, urgent: bool = False) -> bool:
        """Call it once for each span, and scan if it says so."""
        self.spans += 1
        self._observations += observations
        haste = 7 if self.nearness > 0.75 else 3 if self.nearness > 0.45 else 1
        waited = (span.end_s - self._looked_at_s) * haste >= min(_GROWTH * span.end_s, _LONGEST_WAIT_S)
        news = self._observations - self._observations_seen
        grown = news * haste >= min(_GROWTH * self._observations / 2, self._enough_observations)
        due = urgent or self._follow_ups > 0 or (waited and grown)
        self._follow_ups = _FOLLOW_UPS if urgent else max(self._follow_ups - 1, 0)
        if due:
            self._looked_at_s, self._observations_seen = span.end_s, self._observations
        return due
