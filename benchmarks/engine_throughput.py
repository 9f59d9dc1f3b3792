"""The embedded engine's start-up time and canary requests per CPU-second, over HTTP.

    python benchmarks/engine_throughput.py [--requests N] [--clients N]... [-- ALH SERVE OPTIONS]

Cost is the server's CPU time, so a busy machine disturbs it less than it would a rate by the clock.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import time

import aiohttp
import psutil

from alh.workload.generated import GeneratedPlan
from alh.workload.spec import load_spec


async def send_all(url, prompts, clients):
    """Returns the pooled acceptance length and the share of exact answers."""
    steps = accepted = exact = 0
    queue = iter(prompts)

    async def client(session):
        nonlocal steps, accepted, exact
        for prompt in queue:
            body = {
                "prompt": prompt.text,
                "max_tokens": prompt.max_tokens,
                "temperature": 0,
                "ignore_eos": True,
            }
            async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
                answer = await response.json()
            counts = answer.get("metrics", {}).get("speculative_decoding", {})
            steps += counts.get("num_spec_steps", 0)
            accepted += counts.get("num_accepted_draft_tokens", 0)
            exact += answer["choices"][0]["text"] == prompt.answer

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return 1 + accepted / max(1, steps), exact / len(prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, action="append")
    parser.add_argument("serve_options", nargs="*")
    args = parser.parse_args()
    plan = GeneratedPlan(load_spec("canary"), seed=0)
    command = [sys.executable, "-m", "alh", "serve", "--port", "0", *args.serve_options]
    started = time.monotonic()
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            banner = server.stderr.readline()
            url = (re.search(r"http://\S+", banner) or sys.exit(banner + server.stderr.read()))[0]
            print(f"ready after {time.monotonic() - started:.1f} s, {sum(server.cpu_times()[:2]):.1f} CPU-s")
            asyncio.run(send_all(url, [plan.warmup(index, 0) for index in range(len(plan.type_names))], 1))
            for turn, clients in enumerate(args.clients or (1, 4, 16)):
                prompts = [plan.traffic(turn * args.requests + number) for number in range(args.requests)]
                before = sum(server.cpu_times()[:2])
                length, exact = asyncio.run(send_all(url, prompts, clients))
                rate = args.requests / (sum(server.cpu_times()[:2]) - before)
                print(
                    f"{clients:3} clients: {rate:5.1f} requests per CPU-second, acceptance length "
                    f"{length:.2f}, {exact:.1%} exact, {server.memory_info().rss / 2**20:.0f} MiB"
                )
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
