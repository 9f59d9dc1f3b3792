"""Lets shards on a shared disk start their traffic together, once shard 0 has its sentinels' baseline.

A plain file is the signal, since SQLite cannot be read from another machine while it is written.
"""

import asyncio
from pathlib import Path

from alh.files.whole_file import whole_file

LONGEST_WAIT_S = 3600.0
_FILE_NAME = "started"
_POLL_S = 0.2


def release(folder: Path) -> None:
    with whole_file(folder / _FILE_NAME):
        pass


async def wait_for(folder: Path) -> bool:
    """False if the shard in `folder` has not started after `LONGEST_WAIT_S`."""
    for _ in range(int(LONGEST_WAIT_S / _POLL_S)):
        if (folder / _FILE_NAME).exists():
            return True
        await asyncio.sleep(_POLL_S)
    return False
