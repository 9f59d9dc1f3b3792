"""Runs `alh` as a user would."""

import subprocess
import sys
import time

ALH = (sys.executable, "-m", "alh")


def alh(*arguments, **options):
    return subprocess.run(
        [*ALH, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def wait_until(condition, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result
