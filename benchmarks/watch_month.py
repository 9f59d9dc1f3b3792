"""Disk, memory and alerts of a watch over 30 days, on a simulated clock.

    python -m benchmarks.watch_month [--replicas 4] [--interval 60]

Each day one replica restarts and one is replaced by a pod with a new name; another idles each night. The watch
itself restarts after days 10 and 26. From day 25 to day 28 the first replica's acceptance length is 20% down.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from alh.model.verdict import Finding
from alh.store.rollup import Limits
from benchmarks.watch_replicas import DAY_S, Replica, recording

START = 1_780_012_800.0  # a midnight
LIVES = (range(10), range(10, 26), range(26, 30))
BAD_DAYS = range(25, 28)
_FLUSH_S = 1800


@dataclass(frozen=True)
class Day:
    disk_bytes: int
    memory_bytes: int
    start_up_s: float
    raised: list[Finding]
    open_alerts: list[Finding]


async def month(folder: Path, count: int, interval_s: int, limits: Limits) -> AsyncIterator[Day]:
    fleet = [Replica(f"replica-{index}", START) for index in range(count)]
    for days in LIVES:
        cpu_before_s = time.process_time()
        async with recording(folder, limits) as recorder:
            start_up_s, known = time.process_time() - cpu_before_s, recorder.open_alerts
            for day in days:
                midnight, raised = START + day * DAY_S, []
                fleet[0].length = 2.4 if day in BAD_DAYS else 3.0
                fleet[1].restart(midnight)
                fleet[-1] = Replica(f"pod-{day}", midnight)
                for second in range(interval_s, DAY_S + 1, interval_s):
                    fleet[2].is_idle = second < DAY_S / 4
                    for replica in fleet:
                        recorder.add(replica.scrape(midnight + second))
                    if second % _FLUSH_S == 0:
                        await recorder.flush()
                        raised += [finding for finding in recorder.open_alerts if finding not in known]
                        known = recorder.open_alerts
                disk_bytes = sum(file.stat().st_size for file in folder.iterdir())
                yield Day(disk_bytes, psutil.Process().memory_info().rss, start_up_s, raised, known)


async def main(folder: Path, count: int, interval_s: int) -> None:
    number = 0
    async for day in month(folder, count, interval_s, Limits()):
        number += 1
        print(
            f"day {number:2}: {day.disk_bytes / 2**20:.0f} MiB on disk, {day.memory_bytes / 2**20:.0f} MiB of memory, "
            f"{len(day.open_alerts)} open alerts, last start-up {day.start_up_s:.1f} CPU-s"
        )
        for finding in day.raised:
            print(f"  at day {finding.alerted_at_s / DAY_S:.3f}: {finding.message}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=4, help="at least 4")
    parser.add_argument("--interval", type=int, default=60, help="seconds, a divisor of 1800")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch), options.replicas, options.interval))
