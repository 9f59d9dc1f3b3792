"""Turns Ctrl-C and SIGTERM into the cancellation of one task, so that a command can end in order."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interruptible() -> Iterator[None]:
    """The first signal inside the block cancels the current task. Later ones must not spoil the clean-up."""
    task, armed = asyncio.current_task(), True

    def interrupt() -> None:
        nonlocal armed
        if armed and task:
            armed = False
            task.cancel()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, interrupt)
    try:
        yield
    finally:
        armed = False
