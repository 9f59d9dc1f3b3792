"""Soaks that must fail and soaks that must pass, on several seeds. Exits 1 if any does not.

    python -m benchmarks.reproduce embedded   # healthy, and with stale-lookahead: half an hour or more
    python -m benchmarks.reproduce vllm       # 0.22.1, patched, and 0.32.0: one to two hours

Damage grows with requests and not with time. So a seed's healthy soaks go first, and where their pace is too slow for
ENOUGH_REQUESTS, the soak that must fail is lengthened to match.

Each run is kept under --out. With --resume, one that is already there is judged again instead of refused.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HOT = {f"type-0{index}" for index in range(5)}
ENOUGH_REQUESTS = 3500


@dataclass(frozen=True)
class Arm:
    name: str
    drifts: bool
    duration_s: int
    arguments: str = ""


@dataclass(frozen=True)
class Suite:
    seeds: int
    arms: tuple[Arm, ...]


def on_vllm(version: str) -> str:
    return f"--engine vllm --vllm .venv-vllm/{version} --kv-audit"


SUITES = {
    "embedded": Suite(
        5,
        (
            Arm("stale-lookahead", True, 180, "--fault stale-lookahead"),
            Arm("healthy", False, 90),
        ),
    ),
    "vllm": Suite(
        3,
        (
            Arm("0.22.1", True, 300, on_vllm("0.22.1")),
            Arm("0.22.1-patched", False, 300, f"{on_vllm('0.22.1')} --patch lookahead"),
            Arm("0.32.0", False, 300, on_vllm("0.32.0")),
        ),
    ),
}


def duration_of(arm: Arm, healthy_rates: list[float]) -> int:
    rate = min(healthy_rates, default=0)
    return max(arm.duration_s, round(ENOUGH_REQUESTS / rate)) if arm.drifts and rate else arm.duration_s


def verdict_of(arm: Arm, duration_s: int, seed: int, folder: Path, resume: bool) -> dict:
    soak = ["soak", *arm.arguments.split(), "--duration", f"{duration_s}s", "--seed", str(seed), "--out"]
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
    arms = [arm for arm in suite.arms if arm.name in (options.arms or [arm.name])]
    for seed in options.seeds or range(suite.seeds):
        healthy_rates: list[float] = []
        for arm in sorted(arms, key=lambda arm: arm.drifts):
            folder, duration_s = options.out / f"{arm.name}-{seed}", duration_of(arm, healthy_rates)
            verdict = verdict_of(arm, duration_s, seed, folder, options.resume)
            healthy_rates += [] if arm.drifts else [verdict["requests"]["ok"] / duration_s]
            right, cells = judge(arm, verdict)
            rows.append([arm.name, str(seed), f"{duration_s} s", *cells])
            wrong += [] if right else [str(folder)]
    header = [
        "Server",
        "Seed",
        "Traffic",
        "Verdict",
        "Requests",
        "Types named, hot + cold",
        "First alert",
        "Hot sentinels",
        "KV audit",
    ]
    for row in (header, ["---"] * len(header), *sorted(rows)):
        print(f"| {' | '.join(row)} |")
    if wrong or not rows:
        sys.exit(f"not as expected: {', '.join(wrong) or 'no arm has that name'}")


if __name__ == "__main__":
    main()
