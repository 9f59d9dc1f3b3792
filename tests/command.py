"""Runs `alh` as a user would."""

import subprocess
import sys

ALH = (sys.executable, "-m", "alh")


def alh(*arguments, **options):
    return subprocess.run(
        [*ALH, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )
