"""Ends tasks in order: when one of several is done, or at Ctrl-C or SIGTERM."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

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


async def first_to_end(*work: Coroutine[Any, Any, object]) -> None:
    """Runs all until one returns or raises, then cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        if failure := task.exception():
            # A full disk is the same plain error, whichever task met it.
            while isinstance(failure, BaseExceptionGroup):
                failure = failure.exceptions[0]
            raise failure
