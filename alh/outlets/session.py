"""What `soak` and `watch` tell the outside world through. No method blocks, and none raises for a receiver's fault."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from alh.analysis.verdict import Finding, Verdict
from alh.batch import Batch
from alh.outlets.alerts import Alert, Subject
from alh.outlets.labels import label_value
from alh.outlets.options import OutletOptions
from alh.outlets.restarts import Restarts

if TYPE_CHECKING:
    from alh.outlets.delivery.courier import Courier
    from alh.outlets.exporter.server import Exporter

DRAIN_S = 20.0
_VERDICT_GAP_S = 5.0
_VERDICT_CPU_SHARE = 0.01


class Outlets:
    """Entering raises `UsageError` if the exporter's port is taken. Leaving waits `DRAIN_S` at most."""

    def __init__(
        self, options: OutletOptions, *, command: str, run: str, notice: Callable[[str], None]
    ) -> None:
        self._options = options
        self._command = command
        self._run = label_value(options.run_name or run) or command
        self._notice = notice
        self._open: dict[Subject, Alert] = {}
        self._restarts = Restarts()
        self._couriers: list[Courier] = []
        self._stack = AsyncExitStack()
        self._verdict_due_at = 0.0
        self.exporter: Exporter | None = None

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self._options.delivers:
                from alh.outlets.delivery.couriers import open_couriers

                couriers = open_couriers(self._options, self._run, self._notice)
                self._couriers = await stack.enter_async_context(couriers)
            if self._options.listen:
                from alh.outlets.exporter.server import Exporter

                exporter = Exporter(self._options.listen, self._command, self._run, self._couriers)
                self.exporter = await stack.enter_async_context(exporter)
                self._notice(f"Metrics are at {exporter.url}.")
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            waits = [courier.drain() for courier in self._couriers]
            waits += [self.exporter.wait_for_last_scrape()] if self.exporter else []
            try:
                async with asyncio.timeout(DRAIN_S):
                    await asyncio.gather(*waits)
            except TimeoutError:
                pass  # each courier says what it could not deliver as it closes

    def describe(self, *, model: str = "", workload: str = "") -> None:
        if self.exporter:
            self.exporter.status.describe(model, workload)

    def observe(self, batch: Batch) -> None:
        if not (self.exporter or self._couriers):
            return
        restarts = self._restarts.seen_in(batch)
        if self.exporter:
            self.exporter.observe(batch, len(restarts))
        for courier in self._couriers:
            courier.mark(restarts)

    def fire(self, finding: Finding) -> None:
        """Announces it, unless it is open already."""
        self._raise(finding, is_news=True)

    def restore(self, findings: Iterable[Finding]) -> None:
        """Reopens alerts that an earlier process announced."""
        for finding in findings:
            self._raise(finding, is_news=False)

    def resolve(self, finding: Finding) -> None:
        if alert := self._open.pop(Subject.of(finding), None):
            self._publish(replace(alert, resolved_at=time.time()), is_news=True)

    def update(self, verdict: Callable[[], Verdict]) -> None:
        """Call as often as you like: the verdict is asked for only when it is needed, and seldom."""
        if time.monotonic() < self._verdict_due_at or not (self.exporter or (self._couriers and self._open)):
            return
        cpu_before_s = time.thread_time()
        self._show(verdict())
        cost_s = time.thread_time() - cpu_before_s
        self._verdict_due_at = time.monotonic() + max(_VERDICT_GAP_S, cost_s / _VERDICT_CPU_SHARE)

    def finish(self, verdict: Verdict) -> None:
        """The last verdict, which may hold findings that were still waiting for more evidence."""
        for finding in verdict.findings:
            self.fire(finding)
        self._show(verdict)

    def _show(self, verdict: Verdict) -> None:
        for finding in verdict.findings:
            if Subject.of(finding) in self._open:
                self.fire(finding)  # a fresh twin may have added its evidence since
        if self.exporter:
            self.exporter.show(verdict)

    def _raise(self, finding: Finding, is_news: bool) -> None:
        subject = Subject.of(finding)
        known = self._open.get(subject)
        if known is None or known.finding != finding:
            alert = self._open[subject] = Alert(finding, known.fired_at if known else time.time())
            self._publish(alert, is_news and known is None)

    def _publish(self, alert: Alert, is_news: bool) -> None:
        if self.exporter:
            self.exporter.status.take(alert)
        for courier in self._couriers:
            courier.take(alert, is_news)
