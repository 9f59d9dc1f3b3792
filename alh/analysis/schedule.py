"""When to look. Looks cost time, so they come only as fast as the evidence grows."""

from alh.analysis.ticks import Span

_GROWTH = 0.05  # of the run so far
_LONGEST_WAIT_S = 300.0
_ENOUGH_OBSERVATIONS = 3000
_FOLLOW_UPS = 1  # after an urgent look, since a change seldom starts where a span does


class Schedule:
    def __init__(self) -> None:
        self.spans = 0
        self._looked_at_s = 0.0
        self._observations = self._observations_seen = 0.0
        self._follow_ups = 0

    def is_due(self, span: Span, observations: float, urgent: bool = False) -> bool:
        """Call it once for each span, and look if it says so."""
        self.spans += 1
        self._observations += observations
        waited = span.end_s - self._looked_at_s >= min(_GROWTH * span.end_s, _LONGEST_WAIT_S)
        news = self._observations - self._observations_seen
        grown = news >= min(_GROWTH * self._observations / 2, _ENOUGH_OBSERVATIONS)
        due = urgent or self._follow_ups > 0 or (waited and grown)
        self._follow_ups = _FOLLOW_UPS if urgent else max(self._follow_ups - 1, 0)
        if due:
            self._looked_at_s, self._observations_seen = span.end_s, self._observations
        return due
