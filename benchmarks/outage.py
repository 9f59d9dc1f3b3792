"""Kills real vLLM under `alh watch`, starts it again, and times the page and its resolution at a webhook.

The watch has the default interval and policy. Exits 1 if the page takes over two minutes, or any other comes.
"""

import argparse
import asyncio
import os
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from alh.launch.command import LOOPBACK, EngineCommand, free_port
from alh.launch.target import Target
from alh.launch.vllm import vllm_command
from alh.workload.spec import load_spec

TARGET_S = 120
_START_S = 600
_HEALTHY_S = 45  # three scrapes


@asynccontextmanager
async def serving(command: EngineCommand) -> AsyncIterator[None]:
    """Leaving kills its whole process group, as a lost node would."""
    quiet = {"stdout": asyncio.subprocess.DEVNULL, "stderr": asyncio.subprocess.DEVNULL}
    process = await asyncio.create_subprocess_exec(
        *command.argv, env=command.environment, start_new_session=True, **quiet
    )
    try:
        async with asyncio.timeout(_START_S), aiohttp.ClientSession() as session:
            while not await _completes(session, command.url):
                await asyncio.sleep(1)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def _completes(session: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.post(f"{url}/v1/completions", json={"prompt": "up?", "max_tokens": 8}) as answer:
            return answer.ok
    return False


async def measure(vllm: Path, folder: str) -> bool:
    command = vllm_command(Target(vllm=vllm, engine_args=("--dtype", "float32")), load_spec("canary").engine)
    pages: asyncio.Queue[dict] = asyncio.Queue()

    async def take(request: web.Request) -> web.Response:
        pages.put_nowait(await request.json())
        return web.Response()

    webhook, port = web.ServerRunner(web.Server(take)), free_port()
    await webhook.setup()
    await web.TCPSite(webhook, LOOPBACK, port).start()
    options = ("--url", command.url, "--webhook", f"http://{LOOPBACK}:{port}/", "--out", folder)
    async with serving(command):
        watch = await asyncio.create_subprocess_exec(sys.executable, "-m", "alh", "watch", *options)
        await asyncio.sleep(_HEALTHY_S)
    try:
        killed_at = time.monotonic()
        page = await asyncio.wait_for(pages.get(), _START_S)
        paged_s = time.monotonic() - killed_at
        print(f"{paged_s:.0f} s after the kill: {page}")
        async with serving(command):
            back_at = time.monotonic()
            page = await asyncio.wait_for(pages.get(), _START_S)
            print(f"{time.monotonic() - back_at:.0f} s after its first completion: {page}")
            await asyncio.sleep(_HEALTHY_S)
    finally:
        watch.terminate()
        await watch.wait()
        await webhook.cleanup()
    return paged_s <= TARGET_S and pages.empty()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the program, or its virtual environment")
    with tempfile.TemporaryDirectory() as out:
        sys.exit(not asyncio.run(measure(parser.parse_args().vllm, out)))
