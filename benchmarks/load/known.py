"""`sweep` and `compare` against scripted servers whose capacity and speed are known.

python -m benchmarks.load.known sweeps
python -m benchmarks.load.known pairs
"""

import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from alh import api
from benchmarks.load.meter import mock_server

WORKLOAD = """
api: completions
types: { count: 4, hot: 2 }
tokens: { shared: 60, hot_type: [200, 260], cold_type: [100, 200], fresh: [30, 60], output: 24 }
arrivals: { clients: 4 }
"""
SWEEPS = ((4, 0.1, "ttft_p99=500ms"), (1, 0.05, "latency_p90=1s"), (32, 0.4, "ttft_p99=500ms"), (2, 0.2, ()))
PAIRS = 20


def scripted(slots: int, service_s: float):
    return mock_server("scripted", slots, service_s)


def sweeps(folder: Path, **usual: object) -> None:
    for number, (slots, service_s, slo) in enumerate(SWEEPS):
        with scripted(slots, service_s) as url:
            result = api.sweep(url=url, slo=slo, seed=number, out=folder / str(number), **usual)
        found, most = result.capacity_rps or 0, slots / service_s
        sent_s = sum(step.performance.duration_s for step in (*result.scouts, *result.steps))
        print(
            f"{slots} x {service_s} s, {slo}: {found} of {most:g} ({found / most - 1:+.1%}) in {sent_s:.0f} s",
            flush=True,
        )


def pairs(folder: Path, **usual: object) -> None:
    def outcome(number: int, *urls: str) -> str:
        result = api.compare(url=urls, duration_s=4, seed=number, out=folder / str(number), **usual)
        print(result.verdict, result.summary, flush=True)
        return result.verdict.value

    with scripted(4, 0.1) as first, scripted(4, 0.1) as same, scripted(4, 0.12) as slower:
        print("20% slower:", outcome(PAIRS, first, slower))
        print("the same:", dict(Counter(outcome(number, first, same) for number in range(PAIRS))))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        (workload := Path(scratch, "workload.yaml")).write_text(WORKLOAD)
        {"sweeps": sweeps, "pairs": pairs}[sys.argv[1]](Path(scratch), workload=workload, progress=False)
