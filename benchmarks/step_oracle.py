"""How many seconds of traffic a soak takes to catch `stale-lookahead`. It exits 1 if a seed is missed in 60.

python -m benchmarks.step_oracle [--seeds 8191 0 1]

Each soak is interrupted at its first alert. `python -m benchmarks.endurance short` runs the healthy ones.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

_TRAFFIC_S = 60


def is_caught(seed: int) -> bool:
    with TemporaryDirectory() as folder:
        options = f"--duration={_TRAFFIC_S}s", "--fault=stale-lookahead", f"--seed={seed}", f"--out={folder}"
        argv = sys.executable, "-m", "alh", "soak", "--json", *options
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as soak:
            assert soak.stderr
            began_at, taken_s = time.monotonic(), None
            for line in soak.stderr:
                if "sending traffic" in line:
                    began_at = time.monotonic()
                elif line.startswith("ALERT"):
                    taken_s = time.monotonic() - began_at
                    soak.send_signal(signal.SIGINT)
                    break
            verdict = json.loads(soak.communicate()[0])
    named = ", ".join(f"{finding['prompt_type']} by {finding['evidence']}" for finding in verdict["findings"])
    print(f"seed {seed}: {named} after {taken_s:.0f} s" if taken_s else f"seed {seed}: missed", flush=True)
    return taken_s is not None and taken_s <= _TRAFFIC_S


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[8191, *range(19)])
    seeds = parser.parse_args().seeds
    sys.exit(sum(map(is_caught, seeds)) < len(seeds))
