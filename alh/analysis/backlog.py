"""Whether the planned load reached the server. A run that could not deliver it has not tested that load."""

from alh.analysis.policy import Policy
from alh.records import Pulse

_LEAST_QUEUE = 50
_QUEUED_SHARE = 0.25  # of all the run's requests; in a long run such a queue meets `max_in_flight` first


class Backlog:
    def __init__(self) -> None:
        self.unsent = 0
        self._first: int | None = None  # a closed loop has all its clients in flight from the start
        self._peak = 0

    def add(self, pulse: Pulse) -> None:
        """One that was taken during the traffic."""
        self._first = pulse.in_flight if self._first is None else self._first
        self._peak = max(self._peak, pulse.in_flight)

    def shortfall(self, sent: float, late: float, policy: Policy) -> str | None:
        behind = (late + self.unsent) / max(sent + self.unsent, 1)
        if behind > policy.max_unsent_share:
            cause = "The server or alh" if self.unsent > late else "The load generator"
            return f"{cause} fell behind: {behind:.0%} of the requests were sent late or not at all."
        if self._peak - (self._first or 0) > max(_LEAST_QUEUE, _QUEUED_SHARE * sent):
            return (
                f"The server did not keep up: {self._peak:,} requests were waiting at once, "
                f"in a run that completed {sent:,.0f}. Lower the rate, or run for longer."
            )
        return None
