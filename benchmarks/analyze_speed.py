"""Time and peak memory of `alh analyze` on a simulated twelve-hour run of 60 types, in every format.

    python benchmarks/analyze_speed.py                  # 650,000 requests
    python benchmarks/analyze_speed.py --scale 1 10     # and ten times as many, with the ratio

Exits 1 when a log of 650,000 takes over 5 s or 600 MB, or a larger one more than its share of time.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REQUESTS = 650_000
LIMIT_S = 5.0
LIMIT_MB = 600
FORMATS = ("parquet", "csv", "csv.gz", "iso.csv", "comma.csv", "jsonl", "jsonl.gz", "run")
START = 1_780_000_000.0
SPAN_S = 12 * 3600


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float


def simulated_tables(scale: int) -> Iterator[Any]:
    """Healthy traffic, 50,000 requests at a time."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    pieces = 13 * scale
    count, piece_s = REQUESTS // 13, SPAN_S / pieces
    names = [f"type-{i:02}" for i in range(60)]
    for piece in range(pieces):
        steps = rng.binomial(24, 0.5, count) + 1
        ttft_s = rng.lognormal(-2.3, 0.3, count).round(4)
        yield pd.DataFrame(
            {
                "timestamp": (START + piece_s * (piece + np.sort(rng.random(count)))).round(3),
                "prompt_type": rng.choice(names, count, p=[0.1] * 5 + [0.5 / 55] * 55),
                "prompt_tokens": rng.integers(29_000, 31_000, count),
                "cached_tokens": 26_976 * (rng.random(count) < 0.98),
                "output_tokens": 40,
                "spec_steps": steps,
                "accepted_tokens": 39 - steps,
                "ttft_s": ttft_s,
                "latency_s": (ttft_s + steps * rng.lognormal(-4.4, 0.15, count)).round(4),
                "engine_started_at": START,
            }
        )


def write(path: Path, form: str, scale: int) -> None:
    import pandas as pd

    from alh.model.records import RequestRecord, RunInfo
    from alh.store.run import RunWriter

    tables = simulated_tables(scale)
    zipping: Any = {"method": "gzip", "compresslevel": 1} if form.endswith(".gz") else None
    if form == "parquet":
        pd.concat(tables).to_parquet(path, index=False)
    elif form == "run":
        names: Any = dict.fromkeys(["alh_version", "workload_name", "prompts_digest", "workload_digest"], "")
        info = RunInfo(started_at=START, duration_s=SPAN_S, seed=0, workload={}, url="", model="", **names)
        with RunWriter(path, info) as writer:
            for table in tables:
                writer.append(RequestRecord(**row) for row in table.to_dict("records"))
    else:
        for piece, table in enumerate(tables):
            if form == "iso.csv":
                table["timestamp"] = pd.to_datetime(table["timestamp"], unit="s", utc=True).dt.round("ms")
            if "jsonl" in form:
                table.to_json(
                    path, orient="records", lines=True, mode="a", compression=zipping, double_precision=4
                )
            else:
                marks = {"sep": ";", "decimal": ","} if form == "comma.csv" else {}
                table.to_csv(path, index=False, header=not piece, mode="a", compression=zipping, **marks)


def measure(form: str, scale: int, html: bool) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"log.{form}")
        # In another process, because a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write, args=(path, form, scale))
        writer.start()
        writer.join()
        report = ["--html", f"{folder}/report.html"] if html else []
        began = time.perf_counter()
        command = [sys.executable, "-m", "alh", "analyze", str(path), "--json", *report]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if writer.exitcode or os.waitstatus_to_exitcode(status):
            sys.exit(f"{form}: the healthy log did not pass")
        return Cost(
            time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--scale", nargs="+", type=int, default=[1])
    parser.add_argument("--html", action="store_true", help="write the HTML report too")
    options = parser.parse_args()
    missed = False
    print(f"{'format':10} {'requests':>10} {'wall s':>7} {'CPU s':>6} {'peak MB':>8} {'CPU ratio':>10}")
    for form in options.formats:
        costs = {scale: measure(form, scale, options.html) for scale in sorted({1, *options.scale})}
        for scale, cost in costs.items():
            ratio = cost.cpu_s / costs[1].cpu_s
            figures = f"{cost.wall_s:7.1f} {cost.cpu_s:6.1f} {cost.peak_mb:8.0f} {ratio:10.1f}"
            print(f"{form:10} {REQUESTS * scale:10,} {figures}", flush=True)
            missed |= ratio > scale or (scale == 1 and (cost.cpu_s > LIMIT_S or cost.peak_mb > LIMIT_MB))
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
