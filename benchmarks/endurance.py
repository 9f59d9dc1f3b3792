"""Healthy soaks of the embedded engine, which must all pass. docs/measurements.md has the results.

python -m benchmarks.endurance long --out DIR [--duration 60m] [--rate 5]     # needs prometheus on PATH
python -m benchmarks.endurance short --out DIR --seeds 1 2 3
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import psutil

from alh.launch.command import free_port
from benchmarks.load.meter import memory_text, own_mb

_RULES = Path(__file__).resolve().parents[1] / "deploy/prometheus/rules.yml"
_SAMPLE_S = 300
_QUERIES = (
    "count_over_time(up[2d])",
    "sum_over_time(up[2d])",
    "sum(max_over_time(alh_requests_total[2d]))",
    "max_over_time(alh_open_findings[2d])",
    'count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[2d]))',
)


@contextmanager
def _running(argv: Sequence[object], **options: object) -> Iterator[psutil.Popen]:
    with psutil.Popen(list(map(str, argv)), **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()


def _soak(*options: object) -> list[object]:
    return [sys.executable, "-m", "alh", "soak", "--json", *options]


def _passed(folder: Path) -> bool:
    verdict = json.loads((folder / "verdict.json").read_text())
    print(f"{folder.name}: {verdict['verdict']}. {verdict['summary']}", flush=True)
    return verdict["verdict"] == "pass"


def long(options: argparse.Namespace) -> bool:
    out, exporter, address = options.out, free_port(), f"127.0.0.1:{free_port()}"
    job = {"job_name": "alh", "static_configs": [{"targets": [f"127.0.0.1:{exporter}"]}]}
    intervals = {"scrape_interval": "15s", "evaluation_interval": "15s"}
    config = out / "prometheus.yml"
    config.write_text(json.dumps({"global": intervals, "rule_files": [str(_RULES)], "scrape_configs": [job]}))
    prometheus = [
        f"--config.file={config}",
        f"--storage.tsdb.path={out}/tsdb",
        f"--web.listen-address={address}",
    ]
    soak = _soak(
        "--duration", options.duration, "--rate", options.rate, "--listen", exporter, "--out", out / "run"
    )
    with (
        _running(["prometheus", "--log.level=warn", *prometheus]),
        _running(soak, stdout=subprocess.DEVNULL) as harness,
    ):
        began_at = time.monotonic()
        while _outlasts(harness, _SAMPLE_S):
            engine = max(harness.children(recursive=True), key=own_mb)
            minutes = (time.monotonic() - began_at) / 60
            print(f"{minutes:.0f} min: alh {memory_text(harness)}; engine {memory_text(engine)}", flush=True)
        for query in _QUERIES:
            with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as response:
                found = json.load(response)["data"]["result"]
            print(query, [(series["metric"].get("alertname", ""), series["value"][1]) for series in found])
    return _passed(out / "run")


def _outlasts(process: psutil.Popen, seconds: float) -> bool:
    try:
        process.wait(seconds)
    except psutil.TimeoutExpired:
        return True
    return False


def short(options: argparse.Namespace) -> bool:
    def passes(seed: int) -> bool:
        folder = options.out / f"seed-{seed}"
        argv = _soak("--duration", options.duration, "--seed", seed, "--out", folder)
        subprocess.run(list(map(str, argv)), capture_output=True, check=False)
        return _passed(folder)

    return sum(map(passes, options.seeds)) == len(options.seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    for part, duration in ((long, "60m"), (short, "60s")):
        own = parts.add_parser(part.__name__)
        own.add_argument("--out", type=Path, required=True)
        own.add_argument("--duration", default=duration)
        own.set_defaults(part=part)
    parts.choices["long"].add_argument("--rate", type=float, default=5)
    parts.choices["short"].add_argument("--seeds", type=int, nargs="+", required=True)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    sys.exit(not arguments.part(arguments))
