"""Says how long a step of many requests has left, since on a slow server it takes minutes."""

from collections.abc import Callable

from alh.durations import format_duration

_FIRST_GAP_S = 15.0
_LATER_GAP_S = 60.0


class Forecast:
    def __init__(self, say: Callable[[str], None], now: Callable[[], float]) -> None:
        self._say = say
        self._now = now
        self._started_at = now()
        self._next_at = self._started_at + _FIRST_GAP_S

    def advance(self, done: int, total: int) -> None:
        if (now := self._now()) >= self._next_at and done < total:
            self._next_at = now + _LATER_GAP_S
            left_s = (now - self._started_at) / done * (total - done)
            self._say(f"{done / total:.0%} done; about {format_duration(left_s)} of this step left")
