"""The share of one core that `alh watch` takes for a fleet, with its exporter scraped as often as the replicas.

    python -m benchmarks.watch_fleet [--replicas 200] [--seconds 120] [--history-steps 120]

A mock serves whole vLLM metrics pages, and closes each connection. The folder is first given six hours of
history, since a detector with nothing to look back on is cheaper.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from alh.launch.command import free_port
from benchmarks.watch_replicas import Page, Replica, recording, serving

INTERVAL_S = 15
HISTORY_S = 6 * 3600


async def add_history(folder: Path, replicas: list[Replica], steps: int) -> None:
    async with recording(folder) as recorder:
        for step in range(1, steps + 1):
            for replica in replicas:
                recorder.add(replica.scrape(replica.started_at + step * HISTORY_S / steps))
            await recorder.flush()


async def measure(folder: Path, count: int, seconds: int, history_steps: int) -> None:
    replicas: list[Replica] = []
    page, served = Page(), []

    async def metrics(request: web.Request) -> web.Response:
        response = web.Response(text=page.of(replicas[int(request.match_info["index"])].scrape(time.time())))
        response.force_close()
        served.append(len(response.text or ""))
        return response

    async with serving([web.get("/{index}/metrics", metrics)]) as address, aiohttp.ClientSession() as session:
        started_at = time.time() - HISTORY_S
        replicas += [Replica(f"{address}/{index}", started_at) for index in range(count)]
        await add_history(folder, replicas, history_steps)
        exporter = f"127.0.0.1:{free_port()}"
        arguments = [f"--url={replica.name}" for replica in replicas]
        arguments += [f"--out={folder}", f"--listen={exporter}", "--json"]
        watch = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "alh", "watch", *arguments, stdout=asyncio.subprocess.PIPE
        )
        try:
            process = psutil.Process(watch.pid)
            while not served and watch.returncode is None:
                await asyncio.sleep(0.05)
            start_up_s, began_at, before = sum(process.cpu_times()[:2]), time.monotonic(), len(served)
            while time.monotonic() - began_at < seconds:
                await asyncio.sleep(INTERVAL_S)
                async with session.get(f"http://{exporter}/metrics", raise_for_status=True) as response:
                    await response.read()
            elapsed_s, cpu_s = time.monotonic() - began_at, sum(process.cpu_times()[:2]) - start_up_s
            pages, memory_bytes = len(served) - before, process.memory_info().rss
        finally:
            watch.terminate()
        verdict = json.loads((await watch.communicate())[0])
    print(f"{count} replicas: {pages:,} pages of {served[0] / 1000:.0f} kB in {elapsed_s:.0f} s")
    print(f"{cpu_s / elapsed_s:.1%} of one core, {memory_bytes / 2**20:.0f} MiB")
    # On a busy machine scrapes are skipped, which would flatter the share above.
    print(
        f"{1000 * cpu_s / pages:.2f} CPU-ms a page, or {cpu_s / pages * count / INTERVAL_S:.1%} with none skipped"
    )
    print(f"start-up, with {count * history_steps:,} stored scrapes: {start_up_s:.1f} CPU-s")
    print(f"{verdict['verdict']}: {verdict['summary']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=200)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument(
        "--history-steps", type=int, default=120, help="scrapes of each replica in those hours"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(Path(scratch), options.replicas, options.seconds, options.history_steps))
