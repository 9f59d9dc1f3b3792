"""The mock, writing each event by itself a millisecond after the last, as an engine does with each step."""

import asyncio
import sys
from contextlib import suppress

from aiohttp import web

from benchmarks.load.mock import Mock, serve

_STEP_S = 0.001


class Stepwise(Mock):
    async def complete(self, request: web.Request) -> web.StreamResponse:
        *steps, usage, done, _ = (event + b"\n\n" for event in (await self.answer(request)).split(b"\n\n"))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with suppress(ConnectionError):  # a soak cancels some requests
            for event in steps:
                await asyncio.sleep(_STEP_S)
                await response.write(event)
            await response.write_eof(usage + done)
        return response


if __name__ == "__main__":
    serve(int(sys.argv[1]), Stepwise())
