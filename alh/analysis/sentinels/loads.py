"""How busy a server is when a sentinel is answered. A GPU rounds differently in a batch, so noise goes by this."""

import math

from alh.analysis.windows.table import MAX_KEYS

QUIET = 0  # no traffic is running
UNKNOWN_LOAD = 99  # there are no metrics, so it may be any
_RECENT_READINGS = 5


def replica_of(name: str) -> str:
    """From the name of a watch's sentinels, which is `type@replica engine 1` in full."""
    return name.partition("@")[2].partition(" ")[0]


class Loads:
    def __init__(self) -> None:
        self.is_quiet = True
        self._running: dict[tuple[str, str], tuple[float, ...]] = {}  # by replica and engine

    def add(self, running: float, replica: str = "", engine: str = "") -> None:
        if (key := (replica, engine)) in self._running or len(self._running) < MAX_KEYS:
            self._running[key] = (*self._running.get(key, ())[1 - _RECENT_READINGS :], running)

    def level(self, name: str) -> int:
        """From the most requests that ran lately: 1 up to one, 2 up to seven, and one more for each fourfold."""
        if self.is_quiet:
            return QUIET
        replica = replica_of(name)
        peaks = [max(recent) for (its, _), recent in self._running.items() if replica in ("", its)]
        return 1 + int(math.log2(2 * max(*peaks, 1))) // 2 if peaks else UNKNOWN_LOAD
