"""Runs a client against a mock of its own, and measures the client's whole process tree."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

import psutil

from alh.launch.command import free_port

_POLL_S = 0.25
_LONGEST_S = 1800
_OFFLINE = ("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK")


@dataclass(frozen=True)
class Tally:
    requests: int
    bytes: int
    first_at: float | None


@dataclass(frozen=True)
class Usage:
    started_at: float
    served: Tally
    cpu_s: float
    peak_mb: float


def own_mb(process: psutil.Process) -> float:
    """Resident memory less the mapped libraries, which the kernel drops and reads again as it likes."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def memory_text(process: psutil.Process) -> str:
    return f"{process.memory_info().rss / 1e6:.1f} MB, {own_mb(process):.1f} its own"


def tally(url: str) -> Tally:
    with urlopen(f"{url}/tally") as response:
        return Tally(**json.load(response))


@contextmanager
def mock_server(module: str = "mock", *arguments: object) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", f"benchmarks.load.{module}", *map(str, (port, *arguments))]
    with subprocess.Popen(command) as mock:
        try:
            while not _answers(url):
                if mock.poll() is not None:
                    sys.exit("the mock server did not start")
                time.sleep(0.05)
            yield url
        finally:
            mock.terminate()


def _answers(url: str) -> bool:
    with suppress(OSError):
        return bool(tally(url))
    return False


def measure(
    command: Callable[[str], Sequence[object]],
    folder: Path,
    watch: Callable[[psutil.Process, str], None] = lambda process, url: None,
    server: Sequence[object] = (),
) -> Usage:
    """`command` is given the mock's URL, and runs in `folder`. `watch` is called four times a second.

    `server` holds the arguments of `mock_server`.
    """
    log_path = folder / "client.log"
    environment = os.environ | dict.fromkeys(_OFFLINE, "1")
    cpu_s: dict[int, float] = {}
    peak_bytes = 0
    with mock_server(*server) as url, log_path.open("w") as log:
        started_at = time.time()
        client = psutil.Popen(
            list(map(str, command(url))), cwd=folder, env=environment, stdout=log, stderr=log
        )
        while not (ended := os.wait4(client.pid, os.WNOHANG))[0]:
            if time.time() > started_at + _LONGEST_S:
                client.kill()
            with suppress(psutil.Error):
                watch(client, url)
                peak_bytes = max(peak_bytes, _sample_tree(client, cpu_s))
            time.sleep(_POLL_S)
        _, status, own = ended
        served = tally(url)
    # Any verdict will do: a soak may be stopped on purpose, or rightly say that a busy machine slowed the mock.
    if (status and not any(folder.rglob("verdict.json"))) or not served.requests:
        sys.exit(f"{command(url)[0]} failed:\n{log_path.read_text()[-3000:]}")
    return Usage(
        started_at,
        served,
        max(own.ru_utime + own.ru_stime, sum(cpu_s.values())),
        max(_peak_bytes(own), peak_bytes) / 1e6,
    )


def _peak_bytes(child: resource.struct_rusage) -> int:
    """A child starts with its parent's peak, so a figure no higher than that says nothing."""
    return 1024 * child.ru_maxrss * (child.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _sample_tree(root: psutil.Process, cpu_s: dict[int, float]) -> int:
    """The kernel's totals cover one process's memory, and only children that were waited for."""
    if not (children := root.children(recursive=True)):
        return root.memory_info().rss
    cpu_s.update({process.pid: sum(process.cpu_times()[:2]) for process in (root, *children)})
    return sum(process.memory_full_info().pss for process in (root, *children))
