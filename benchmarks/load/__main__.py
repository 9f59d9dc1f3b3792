"""What it costs to send `skewed-30k`, for alh and for other load generators, against the same mock server.

    python -m benchmarks.load cost [--stepwise] [--tokenizer NAME --aiperf PATH --vllm PATH --vllm-rs PATH]
    python -m benchmarks.load timing
    python -m benchmarks.load memory

alh runs as its users run it, with recording and detection on. docs/measurements.md has the method.
"""

import argparse
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import psutil

from alh.model.records import Role
from alh.store.run import StoredRun
from benchmarks.load import clients
from benchmarks.load.meter import Usage, measure, memory_text, tally

_ROUNDS = 3
_RATE, _TIMING_S = 500, 60
_MEMORY_MARKS = range(65_000, 650_001, 65_000)


class _Cost(NamedTuple):
    name: str
    ms: float
    short: Usage
    long: Usage


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder)


def _run(client: clients.Client, size: int, server: str) -> Usage:
    with _scratch() as folder:
        return measure(lambda url: client.command(url, size, folder), folder, server=[server])


def _cost(client: clients.Client, server: str) -> _Cost:
    """The difference between a long run and a short one leaves out what starting and ending cost."""
    short, long = (_run(client, size, server) for size in client.sizes)
    ms = 1000 * (long.cpu_s - short.cpu_s) / (long.served.requests - short.served.requests)
    return _Cost(client.name, ms, short, long)


def cost(options: argparse.Namespace) -> None:
    # In turns, since a shared machine's speed changes from one minute to the next.
    server = "stepwise" if options.stepwise else "mock"
    pair = clients.bare(options.stepwise), clients.alh()
    rounds = [[_cost(client, server) for client in pair] for _ in range(_ROUNDS)]
    rounds.sort(key=lambda pair: pair[1].ms / pair[0].ms)
    print("alh / bare in each round:", *(f"{ours.ms / bare.ms:.2f}" for bare, ours in rounds))
    bare, ours = rounds[_ROUNDS // 2]
    others = [
        clients.vllm_bench(name, program.absolute(), options.tokenizer)
        for name, program in (("vllm-rs bench serve", options.vllm_rs), ("vllm bench serve", options.vllm))
        if program
    ]
    if options.aiperf:
        others.append(clients.aiperf(options.aiperf.absolute(), options.tokenizer))
    print("| Client | CPU-ms a request | Times bare | First request, s | Requests | Peak MB | Body kB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, ms, short, long in chain((bare, ours), (_cost(client, server) for client in others)):
        print(
            f"| {name} | {ms:.2f} | {ms / bare.ms:.1f} | {long.served.first_at - long.started_at:.1f} "
            f"| {short.served.requests:,} and {long.served.requests:,} "
            f"| {short.peak_mb:,.0f} and {long.peak_mb:,.0f} "
            f"| {long.served.bytes / long.served.requests / 1000:.0f} |",
            flush=True,
        )


def timing(_: argparse.Namespace) -> None:
    with _scratch() as folder:
        options = "--rate", _RATE, "--duration", f"{_TIMING_S}s", "--out", "run"
        usage = measure(lambda url: clients.soak(url, *options), folder)
        requests = [batch.requests for batch in StoredRun(folder / "run").batches()]
    traffic = [batch[batch.role == Role.TRAFFIC] for batch in requests]
    sent_at = np.concatenate([batch.timestamp for batch in traffic])
    late_ms = 1000 * (sent_at - np.concatenate([batch.due_at for batch in traffic]))
    print(f"first request after {usage.served.first_at - usage.started_at:.2f} s", end=", ")
    print(f"and the first of the traffic after {sent_at.min() - usage.started_at:.2f} s")
    print(
        f"{len(late_ms):,} requests at {_RATE}/s; {np.mean(abs(late_ms) <= 5):.2%} left within 5 ms of when due"
    )
    print("late by, ms:", ", ".join(f"p{p} {np.percentile(late_ms, p):.2f}" for p in (0, 50, 99, 99.9, 100)))


def memory(_: argparse.Namespace) -> None:
    marks = list(_MEMORY_MARKS)

    def watch(process: psutil.Process, url: str) -> None:
        if marks and (requests := tally(url).requests) >= marks[0]:
            print(f"{requests:,} requests: {memory_text(process)}", flush=True)
            if marks.pop(0) == _MEMORY_MARKS[-1]:
                process.send_signal(signal.SIGINT)

    with _scratch() as folder:
        usage = measure(
            lambda url: clients.soak(url, "--clients", clients.CLIENTS, "--hours", 1), folder, watch
        )
    print(f"peak, the reports included: {usage.peak_mb:.0f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, timing, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "--tokenizer", help="for the other clients: a model that is whole in your Hugging Face cache"
    )
    parser.add_argument("--stepwise", action="store_true", help="the mock writes each event by itself")
    for program in ("--aiperf", "--vllm", "--vllm-rs"):
        parser.add_argument(program, type=Path, help="the program, to measure it too")
    arguments = parser.parse_args()
    if (arguments.aiperf or arguments.vllm or arguments.vllm_rs) and not arguments.tokenizer:
        parser.error("the other clients need --tokenizer")
    parts[arguments.part](arguments)
