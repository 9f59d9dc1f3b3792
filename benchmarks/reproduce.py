"""Soaks that must fail and soaks that must pass, on several seeds. Exits 1 if any does not.

    python -m benchmarks.reproduce embedded   # healthy, and with stale-lookahead: 25 minutes
    python -m benchmarks.reproduce vllm       # 0.22.1, patched, and 0.32.0: an hour

Each run is kept under --out. With --resume, one that is already there is judged again instead of refused.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HOT = {f"type-0{index}" for index in range(5)}


@dataclass(frozen=True)
class Arm:
    name: str
    drifts: bool
    arguments: str


@dataclass(frozen=True)
class Suite:
    seeds: int
    arms: tuple[Arm, ...]


def on_vllm(version: str) -> str:
    return f"--duration 5m --engine vllm --vllm .venv-vllm/{version} --kv-audit"


SUITES = {
    "embedded": Suite(
        5,
        (
            Arm("stale-lookahead", True, "--duration 3m --fault stale-lookahead"),
            Arm("healthy", False, "--duration 90s"),
        ),
    ),
    "vllm": Suite(
        3,
        (
            Arm("0.22.1", True, on_vllm("0.22.1")),
            Arm("0.22.1-patched", False, f"{on_vllm('0.22.1')} --patch lookahead"),
            Arm("0.32.0", False, on_vllm("0.32.0")),
        ),
    ),
}


def verdict_of(arm: Arm, seed: int, folder: Path, resume: bool) -> dict:
    soak = ["soak", *arm.arguments.split(), "--seed", str(seed), "--out"]
    command = ["analyze"] if resume and (folder / "verdict.json").exists() else soak
    done = subprocess.run(
        [sys.executable, "-m", "alh", *command, folder, "--json"], stdout=subprocess.PIPE, check=False
    )
    if not done.stdout:
        sys.exit(f"alh {command[0]} gave no verdict for {folder}")
    return json.loads(done.stdout)


def judge(arm: Arm, verdict: dict) -> tuple[bool, list[str]]:
    """Whether the run showed what it must, and the cells of its row."""
    audit = [finding for finding in verdict["findings"] if finding["evidence"] == "engine"]
    others = [finding for finding in verdict["findings"] if finding not in audit]
    named = {finding["prompt_type"] for finding in others}
    if arm.drifts:
        # The audit's finding alone is not enough, and the hit rate and the text must be untouched.
        right = bool(named & HOT) and {finding["signal"] for finding in others} == {"acceptance_length"}
        right &= bool(audit) == ("--kv-audit" in arm.arguments)
    else:
        right = verdict["verdict"] == "pass"
    hot = [verdict["types"][name] for name in sorted(HOT)]
    changes = [summary["sentinel_current"] / summary["sentinel_baseline"] - 1 for summary in hot]
    return right, [
        verdict["verdict"],
        f"{verdict['requests']['ok']:,}",
        f"{len(named & HOT)} + {len(named - HOT - {None})}",
        f"{min(finding['alerted_at_s'] for finding in others):.0f} s" if others else "-",
        f"{max(changes):+.1%} to {min(changes):+.1%}",
        ("damage" if audit else "clean") if "--kv-audit" in arm.arguments else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--arms", nargs="+")
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    rows, wrong = [], []
    for arm in suite.arms:
        for seed in (options.seeds or range(suite.seeds)) if arm.name in (options.arms or [arm.name]) else ():
            folder = options.out / f"{arm.name}-{seed}"
            right, cells = judge(arm, verdict_of(arm, seed, folder, options.resume))
            rows.append([arm.name, str(seed), *cells])
            wrong += [] if right else [str(folder)]
    header = [
        "Server",
        "Seed",
        "Verdict",
        "Requests",
        "Types named, hot + cold",
        "First alert",
        "Hot sentinels",
        "KV audit",
    ]
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    if wrong or not rows:
        sys.exit(f"not as expected: {', '.join(wrong) or 'no arm has that name'}")


if __name__ == "__main__":
    main()
