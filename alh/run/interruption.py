"""Turns Ctrl-C and SIGTERM into the cancellation of one task, so that a command can end in order."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def restoring_signals() -> Iterator[None]:
    """For around the event loop: uvloop leaves its handlers behind, and a calling program could not be stopped."""
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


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
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, interrupt)
    try:
        yield
    finally:
        armed = False
