"""What `soak` and `watch` tell the outside world through. No method blocks, and none raises for a receiver's fault."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from alh.alerts.alert import Alert, Subject, label_value, restarts_among
from alh.alerts.options import OutletOptions
from alh.model.batch import Batch
from alh.model.counters import UnrecordedRestarts
from alh.model.verdict import Finding, Verdict

if TYPE_CHECKING:  # a run with no outlets does not pay for importing them
    from alh.alerts.notifier import Notifier
    from alh.exporter.server import Collector, Exporter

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
        self._restarts = UnrecordedRestarts()
        self._notifiers: list[Notifier] = []
        self._metrics: Collector | None = None
        self._exporter: Exporter | None = None
        self._stack = AsyncExitStack()
        self._verdict_due_at = 0.0
        self._has_finished = False

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self._options.delivers:
                from alh.alerts.notifiers import open_notifiers

                notifiers = open_notifiers(self._options, self._run, self._notice)
                self._notifiers = await stack.enter_async_context(notifiers)
            if self._options.listen:
                from alh.exporter.server import Collector, Exporter

                self._metrics = Collector(self._command, self._run, [c.receiver for c in self._notifiers])
                exporter = Exporter(self._options.listen, self._metrics)
                self._exporter = await stack.enter_async_context(exporter)
                self._notice(f"Metrics are at {exporter.url}")
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            waits = [notifier.drain() for notifier in self._notifiers]
            if self._exporter and self._has_finished:
                waits.append(self._exporter.wait_for_last_scrape())
            with suppress(TimeoutError):  # each notifier says what it could not deliver as it closes
                await asyncio.wait_for(asyncio.gather(*waits), DRAIN_S)

    @property
    def has_unsent_messages(self) -> bool:
        """Whether news was lost, or would be if alh ended now. It still answers after leaving."""
        once = [notifier for notifier in self._notifiers if not notifier.repeats_itself]
        return any(notifier.is_behind or notifier.receiver.results["dropped"] for notifier in once)

    def describe(self, *, model: str = "", workload: str = "") -> None:
        if self._metrics:
            self._metrics.status.describe(model, workload)

    def recall(self, batch: Batch) -> None:
        """Records from before this process went live. They give the exporter its baselines."""
        if self._metrics:
            self._metrics.recall(batch)

    def observe(self, batch: Batch) -> None:
        if not (self._metrics or self._notifiers):
            return
        restarts = restarts_among([*self._restarts.seen_in(batch), *batch.events])
        if self._metrics:
            self._metrics.observe(batch, len(restarts))
        for notifier in self._notifiers:
            notifier.mark(restarts)

    def follow(self, open_findings: Iterable[Finding]) -> None:
        """Announces each of these that is new, and the recovery of each open alert that is not among them."""
        by_subject = {Subject.of(finding): finding for finding in open_findings}
        for subject in [subject for subject in self._open if subject not in by_subject]:
            self._publish(replace(self._open.pop(subject), resolved_at=time.time()), is_news=True)
        for finding in by_subject.values():
            self._raise(finding, is_news=True)

    def restore(self, findings: Iterable[Finding]) -> None:
        """Reopens alerts that an earlier process announced."""
        for finding in findings:
            self._raise(finding, is_news=False)

    def update(self, verdict: Callable[[], Verdict]) -> None:
        """Call as often as you like: the verdict is asked for only when it is needed, and seldom.

        This method alone may be called from another thread.
        """
        if not self._metrics:
            return
        self._metrics.status.mark_judged()
        if time.monotonic() < self._verdict_due_at:
            return
        cpu_before_s = time.thread_time()
        self._metrics.findings.show(verdict())
        cost_s = time.thread_time() - cpu_before_s
        self._verdict_due_at = time.monotonic() + max(_VERDICT_GAP_S, cost_s / _VERDICT_CPU_SHARE)

    def finish(self, verdict: Verdict) -> None:
        """The last verdict, which may hold findings that were still waiting for more evidence."""
        self._has_finished = True
        self.follow(finding for finding in verdict.findings if finding.resolved_at_s is None)
        if self._metrics:
            self._metrics.findings.show(verdict)

    def _raise(self, finding: Finding, is_news: bool) -> None:
        subject = Subject.of(finding)
        known = self._open.get(subject)
        if known is None or known.finding != finding:  # a fresh twin may have added its evidence
            alert = self._open[subject] = Alert(finding, known.fired_at if known else time.time())
            self._publish(alert, is_news and known is None)

    def _publish(self, alert: Alert, is_news: bool) -> None:
        if self._metrics:
            self._metrics.findings.take(alert)
        for notifier in self._notifiers:
            notifier.take(alert, is_news)
