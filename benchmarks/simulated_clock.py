"""An event loop whose clock jumps to the next timer whenever nothing is ready, so that hours pass in minutes.

Sockets are real, and must be on loopback and served by the same loop: there, what was sent can be read at once.
"""

import asyncio
import selectors
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest.mock import patch


class _JumpingSelector(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(None if timeout is None else 0)
        # Each turn takes a moment, so that no two records have the same time.
        self.now_s += 1e-5 + (0.0 if ready else timeout or 0.0)
        return ready


class _InlineExecutor(ThreadPoolExecutor):
    """The clock would otherwise run on while a thread works."""

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future = super().submit(work, *arguments, **keywords)
        future.exception()
        return future


def run(main: Coroutine[Any, Any, Any]) -> Any:
    selector, epoch = _JumpingSelector(), time.time()
    with (
        patch("time.monotonic", lambda: selector.now_s),
        patch("time.time", lambda: epoch + selector.now_s),
        asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner,
    ):
        runner.get_loop().set_default_executor(_InlineExecutor())
        return runner.run(main)
