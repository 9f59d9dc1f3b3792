"""The one source of time for a run's records."""

import asyncio
import time


class Clock:
    """Epoch seconds that never step, whatever happens to the system's time during a run."""

    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()

    def now(self) -> float:
        return self._offset_s + time.monotonic()

    async def sleep_until(self, moment: float) -> None:
        await asyncio.sleep(max(0.0, moment - self.now()))
