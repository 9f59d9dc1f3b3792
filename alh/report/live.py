"""What a person sees during a run: a live table on a terminal, and plain lines anywhere else."""

import threading
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from alh.durations import format_duration
from alh.model.verdict import Finding, Verdict
from alh.report.terminal import finding_line, plain, types_table

_REDRAW_S = 1.0
_LINES_PER_RUN = 10
_LINE_GAP_S = (10.0, 300.0)
_FIRST_GAP_S = 15.0
_LATER_GAP_S = 60.0
_WATCH_GAP_S = (30.0, 3600.0)


class LiveDisplay:
    def __init__(self, console: Console | None = None, now: Callable[[], float] = time.monotonic) -> None:
        self._console = console or Console(stderr=True, highlight=False)
        self._now = now
        # Standard output is left alone, since it may be carrying JSON to another program.
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._traffic: tuple[float, float] | None = None  # when it started, and for how long
        self._watching_since: float | None = None
        self._next_update_at = 0.0
        self._drawing = threading.Lock()  # `update` may come from another thread

    @classmethod
    def silent(cls) -> Self:
        return cls(Console(quiet=True, force_terminal=False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def phase(self, text: str) -> None:
        with self._drawing:
            self._traffic = None
            self._live.stop()
        self._print(plain(f"alh: {text}"))

    def notice(self, text: str) -> None:
        self._print(plain(f"note: {text}", "yellow"))

    def alert(self, finding: Finding) -> None:
        self._print(finding_line(finding))

    def start_traffic(self, duration_s: float, done_s: float = 0.0) -> None:
        """`done_s` of it were sent before a restart."""
        self.phase(f"sending traffic for {format_duration(max(duration_s - done_s, 1.0))}")
        self._next_update_at = self._now() + self._gap_s(duration_s)
        self._traffic = self._now() - done_s, duration_s

    def start_watching(self) -> None:
        """A watch has no end, so its lines come ever more seldom."""
        self._next_update_at = self._now() + _WATCH_GAP_S[0]
        self._watching_since = self._now()

    def update(self, verdict: Callable[[], Verdict]) -> None:
        """Call as often as you like: the verdict is asked for only when it is to be shown."""
        with self._drawing:
            if self._traffic and self._now() >= self._next_update_at:
                self._draw(verdict(), *self._traffic)
            elif self._watching_since is not None and self._now() >= self._next_update_at:
                elapsed_s = self._now() - self._watching_since
                self._next_update_at = self._now() + min(elapsed_s, _WATCH_GAP_S[1])
                self._print(plain(f"{format_duration(elapsed_s)} watched | so far: {verdict().summary}"))

    def _draw(self, current: Verdict, started_at: float, duration_s: float) -> None:
        self._next_update_at = self._now() + self._gap_s(duration_s)
        elapsed_s = min(self._now() - started_at, duration_s)
        status = _status(current, elapsed_s, duration_s)
        if self._console.is_interactive:
            self._live.start()
            bar = ProgressBar(duration_s, elapsed_s, width=60)
            self._live.update(Group(types_table(current), Text(), status, bar), refresh=True)
        else:
            self._print(status)

    def _gap_s(self, duration_s: float) -> float:
        shortest, longest = _LINE_GAP_S
        return (
            _REDRAW_S
            if self._console.is_interactive
            else min(max(shortest, duration_s / _LINES_PER_RUN), longest)
        )

    def _print(self, line: Text) -> None:
        self._console.print(line, soft_wrap=True)


def _status(verdict: Verdict, elapsed_s: float, duration_s: float) -> Text:
    counts = verdict.requests
    parts = [
        f"{format_duration(elapsed_s)} done, {format_duration(duration_s - elapsed_s)} left",
        f"{counts.sent:,} requests ({counts.sent / elapsed_s:.1f}/s), {counts.failed:,} failed",
    ]
    if verdict.types:
        name, busiest = max(verdict.types.items(), key=lambda item: item[1].requests)
        if busiest.acceptance_length:
            parts.append(f"{name} AL {busiest.acceptance_length:.2f}")
    parts.append(f"alerts: {len(verdict.findings)}")
    return plain(" | ".join(parts))


class Forecast:
    """Says how long a step of many requests has left, since on a slow server it takes minutes."""

    def __init__(self, say: Callable[[str], None], now: Callable[[], float]) -> None:
        self._say = say
        self._now = now
        self._started_at = now()
        self._next_at = self._started_at + _FIRST_GAP_S

    def advance(self, done: int, total: int) -> None:
        if (now := self._now()) >= self._next_at and done < total:
            self._next_at = now + _LATER_GAP_S
            left_s = (now - self._started_at) / done * (total - done)
            self._say(f"{done / total:.0%} done; about {format_duration(left_s)} of this step left")
