"""The command that gives each client the work of `skewed-30k`: a closed loop, a fresh tail in every prompt."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random

from benchmarks.load.mock import MODEL

CLIENTS = 8
_BODY_BYTES = 135_000
_BLOCK_TOKENS = 512
_SHARED_BLOCKS, _TYPE_BLOCKS, _FRESH_BLOCKS = 8, 45, 6


@dataclass(frozen=True)
class Client:
    name: str
    sizes: tuple[int, int]  # of its short run and its long one
    command: Callable[[str, int, Path], Sequence[object]]  # from a URL, a size and a folder


def soak(url: str, *options: object) -> list[object]:
    return [sys.executable, "-m", "alh", "soak", "--url", url, "--workload", "skewed-30k", *options]


def alh() -> Client:
    """Its size is in seconds."""
    return Client(
        "alh", (3, 23), lambda url, size, _: soak(url, "--clients", CLIENTS, "--duration", f"{size}s")
    )


def bare(is_stepwise: bool) -> Client:
    """A stepwise mock serves far fewer requests a second."""
    script = Path(__file__).with_name("bare.py")
    return Client(
        "bare aiohttp",
        (1_000, 9_000) if is_stepwise else (5_000, 55_000),
        lambda url, size, _: [sys.executable, script, url, size, CLIENTS, _BODY_BYTES],
    )


def vllm_bench(name: str, program: Path, tokenizer: str) -> Client:
    def command(url: str, size: int, folder: Path) -> list[object]:
        return [
            *(program, "bench", "serve", "--base-url", url, "--model", MODEL, "--tokenizer", tokenizer),
            *("--dataset-name", "timed_trace", "--dataset-path", _write_trace(folder, size)),
            *("--timed-trace-chunk-hash-size", _BLOCK_TOKENS, "--no-self-timed"),
            *("--num-prompts", size, "--max-concurrency", CLIENTS, "--disable-tqdm"),
        ]

    return Client(name, (500, 2500), command)


def aiperf(program: Path, tokenizer: str) -> Client:
    def command(url: str, size: int, folder: Path) -> list[object]:
        return [
            *(program, "profile", "--url", url, "--model", MODEL, "--tokenizer", tokenizer),
            *("--endpoint-type", "chat", "--streaming", "--use-server-token-count"),
            *("--custom-dataset-type", "mooncake_trace", "--input-file", _write_trace(folder, size)),
            *("--no-fixed-schedule", "--request-count", size, "--concurrency", CLIENTS),
            *("--no-gpu-telemetry", "--no-server-metrics", "--ui", "none"),
        ]

    return Client("AIPerf", (500, 2500), command)


def _write_trace(folder: Path, requests: int) -> Path:
    """A Mooncake trace, from which these clients build long prompts most cheaply."""
    rng, path = Random(0), folder / "trace.jsonl"
    fresh_ids = count(_SHARED_BLOCKS + 60 * _TYPE_BLOCKS)
    with path.open("w") as trace:
        for number in range(requests):
            first = _SHARED_BLOCKS + _TYPE_BLOCKS * (rng.randrange(5) if number % 2 else rng.randrange(5, 60))
            ids = [*range(_SHARED_BLOCKS), *range(first, first + _TYPE_BLOCKS)]
            ids += [next(fresh_ids) for _ in range(_FRESH_BLOCKS)]
            lengths = {"input_length": len(ids) * _BLOCK_TOKENS, "output_length": 40}
            print(json.dumps({"timestamp": number, **lengths, "hash_ids": ids}), file=trace)
    return path
