"""The scripted server as a program: PORT CRASHES. While the file CRASHES is not empty, it crashes under load."""

import os
import sys
from pathlib import Path

from aiohttp import web

from tests.fake_server import FakeServer


def main():
    crashes = Path(sys.argv[2])

    async def answer(request, _):
        traffic = [h for h in server.headers if h.get("X-Request-Id", "").startswith("alh.traffic")]
        if len(traffic) >= 5 and (left := crashes.read_text()):
            crashes.write_text(left[1:])
            print("out of memory", flush=True)
            os._exit(7)

    server = FakeServer(answer=answer)
    app = web.Application(middlewares=[server.check_key])
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/v1/completions", server.complete)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), shutdown_timeout=0.01)


if __name__ == "__main__":
    main()
