"""Runs coroutines side by side, until one of them ends."""

import asyncio
from collections.abc import Coroutine
from typing import Any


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
