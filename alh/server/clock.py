"""The one source of time for a run's records."""

import asyncio
import time

_LEAST_STEP_S = 0.01


class Clock:
    """Epoch seconds that never step back, whatever happens to the system's time during a run."""

    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()

    def now(self) -> float:
        return self._offset_s + time.monotonic()

    def continue_after(self, moment: float) -> None:
        """Keeps records in order where the last was written by a clock that is ahead of this one."""
        self._offset_s += max(0.0, moment + _LEAST_STEP_S - self.now())

    async def sleep_until(self, moment: float) -> None:
        await asyncio.sleep(max(0.0, moment - self.now()))
