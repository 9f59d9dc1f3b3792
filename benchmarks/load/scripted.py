"""A server of known capacity: so many slots, each of which holds a request for a fixed time.

python -m benchmarks.load.scripted PORT SLOTS SECONDS
"""

import asyncio
import heapq
import sys
import time

from aiohttp import web

from benchmarks.load.mock import Mock, serve

_PREFILL_SHARE = 0.25


class Slots(Mock):
    """Times are booked ahead, so that a late wake-up costs no capacity."""

    def __init__(self, slots: int, service_s: float) -> None:
        super().__init__()
        self._free_at = [0.0] * slots
        self._service_s = service_s

    async def complete(self, request: web.Request) -> web.StreamResponse:
        first, separator, rest = (await self.answer(request)).partition(b"\n\n")
        starts_at = max(time.monotonic(), self._free_at[0])
        heapq.heapreplace(self._free_at, starts_at + self._service_s)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for share, piece in ((_PREFILL_SHARE, first + separator), (1, rest)):
            await asyncio.sleep(starts_at + share * self._service_s - time.monotonic())
            await response.write(piece)
        return response


if __name__ == "__main__":
    serve(int(sys.argv[1]), Slots(int(sys.argv[2]), float(sys.argv[3])))
