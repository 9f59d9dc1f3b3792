"""A watch from start to verdict: take up the folder, follow the source until told to stop, write the reports."""

import asyncio
from contextlib import ExitStack, nullcontext, suppress

import msgspec
import uvloop

from alh import __version__
from alh.errors import StartInterruptedError, UsageError
from alh.model.policy import Policy
from alh.model.records import WATCHED, RunInfo
from alh.model.verdict import Verdict
from alh.report.files import write_reports
from alh.report.live import LiveDisplay
from alh.run.analyze import load_policy
from alh.run.outlets import Outlets
from alh.run.recorder import Recorder
from alh.run.tasks import interruptible, restoring_signals
from alh.store.rollup import WatchStore
from alh.store.run import StoredRun, claim_folder, has_begun
from alh.watch.options import WatchOptions
from alh.watch.sources.source import Carrier, Pace
from alh.workload.spec import Spec, load_spec


def watch(options: WatchOptions, display: LiveDisplay | None = None) -> Verdict:
    """Ctrl-C or SIGTERM ends it with a verdict. Open alerts stay open, for the next watch of the same folder."""
    display = display or LiveDisplay.silent()
    job = Watch(options, display)
    try:
        with restoring_signals(), claim_folder(options.out, resume=True), display:
            verdict = uvloop.run(job.run())
            display.phase(
                f"the watch is in {options.out}; its report is {write_reports(options.out, verdict)}"
            )
    except asyncio.CancelledError:
        raise StartInterruptedError("interrupted before the watch was ready") from None
    return verdict


class Watch:
    """Making one checks everything that can be checked without a server."""

    def __init__(self, options: WatchOptions, display: LiveDisplay) -> None:
        self._options = options
        self._display = display
        spec = _sentinel_spec(options)
        policy = load_policy(options.policy) if options.policy else spec.policy if spec else Policy()
        self._policy = msgspec.structs.replace(policy, resolve_alerts=True)
        self._pace = Pace(options.interval_s, options.duration_s, policy.stall_s)
        self._source = options.open_source(self._pace, spec)

    async def run(self) -> Verdict:
        options, display, info = self._options, self._display, self._describe()
        outlets = Outlets(
            options.outlets, command="watch", run=options.out.resolve().name, notice=display.notice
        )
        carrier = self._source if isinstance(self._source, Carrier) else None
        with ExitStack() as folder:  # outlasts the outlets, to record what they delivered as they closed
            async with outlets, carrier.serving(options.out, display) if carrier else nullcontext():
                outlets.describe(model=info.model, workload=info.workload_name)
                with interruptible():
                    while True:
                        try:
                            return await self._record(info, outlets, folder)
                        except Exception as failure:
                            if not (carrier and await carrier.outlast(failure)):
                                raise
                        with suppress(Exception):  # it is the same failure
                            folder.close()

    async def _record(self, info: RunInfo, outlets: Outlets, folder: ExitStack) -> Verdict:
        store = folder.enter_context(WatchStore(self._options.out, info))
        recorder = folder.enter_context(Recorder(store, outlets, self._display))
        await recorder.replay()
        self._display.phase(f"watching {self._source.subject}, in {self._options.out}")
        if not (self._options.outlets.delivers or self._options.outlets.listen):
            self._display.phase(
                "alerts show only here; to be paged, add --alertmanager, --slack or --webhook"
            )
        self._display.start_watching()
        with suppress(asyncio.CancelledError):
            await self._source.run(recorder)
        return recorder.verdict()

    def _describe(self) -> RunInfo:
        options, started_at = self._options, self._pace.clock.now()
        if has_begun(options.out):
            earlier = StoredRun(options.out).info
            if (source := earlier.workload.get(WATCHED)) != options.source:
                held = f"a watch of {source}" if source else "a soak"
                raise UsageError(f"{options.out} holds {held}; choose another --out")
            started_at = earlier.started_at
            self._display.phase(f"going on from the records in {options.out}")
        sentinels = options.sentinels
        return RunInfo(
            alh_version=__version__,
            started_at=started_at,
            duration_s=options.duration_s or 0.0,
            seed=sentinels.seed if sentinels else 0,
            workload_name=sentinels.workload if sentinels else "",
            workload={WATCHED: options.source, "policy": msgspec.to_builtins(self._policy)},
            prompts_digest="",
            workload_digest="",
            url=self._source.subject,
            model=(sentinels and sentinels.model) or "",
        )


def _sentinel_spec(options: WatchOptions) -> Spec | None:
    workload = options.sentinels and options.sentinels.workload
    spec = load_spec(workload) if workload else None
    if spec and not spec.sentinels.hot_prompts:
        raise UsageError("the workload has no sentinels to send: its `sentinels.hot_prompts` is 0")
    return spec
