"""How a receiver is faring. It goes by its kind alone: any part of its URL, even the host, may be the secret."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from alh.alerts.failure import Failure

Send = Callable[[Any], Awaitable[Failure | None]]

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 60.0


class Receiver:
    def __init__(self, name: str, send: Send, notice: Callable[[str], None]) -> None:
        self.name = name
        self.results = Counter({"delivered": 0, "failed": 0, "dropped": 0})
        self.failures_in_a_row = 0
        self._send = send
        self._notice = notice

    async def post(self, body: object) -> Failure | None:
        try:
            failure = await self._send(body)
        except Exception as error:  # one message that cannot be sent must not silence all later ones
            failure = Failure.of_error(error)
        self.results["failed" if failure else "delivered"] += 1
        if failure and not self.failures_in_a_row:
            self._notice(f"Could not deliver to {self.name}: {failure.reason}.")
        elif not failure and self.failures_in_a_row:
            self._notice(f"Delivery to {self.name} works again.")
        self.failures_in_a_row = self.failures_in_a_row + 1 if failure else 0
        return failure

    def pause_s(self, failure: Failure) -> float:
        doubled_s = _FIRST_PAUSE_S * 2.0 ** min(self.failures_in_a_row - 1, 10)
        return min(max(doubled_s, failure.retry_after_s), _LONGEST_PAUSE_S)

    def give_up(self, what: str) -> None:
        self.results["dropped"] += 1
        self._notice(f"Gave up on delivering {what} to {self.name}.")
