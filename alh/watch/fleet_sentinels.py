"""`--workload`: gives each replica a sender, and sweeps it at its own pace, so that a hung one delays no other."""

import asyncio
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NoReturn

import aiohttp

from alh.analysis.windows.table import MAX_KEYS
from alh.errors import NotReadyError, UsageError
from alh.launch.server import Server
from alh.model.records import Event, EventKind, RequestRecord, Role
from alh.run.fitting import fit_workload
from alh.run.watch_recorder import Recorder
from alh.sentinels.sender import SenderState, SentinelSender, Sweeps
from alh.sentinels.sentinel_set import BASELINE_READINGS, SentinelSet, lines_of
from alh.server.clock import Clock
from alh.server.discovery import find_model
from alh.server.transport import Transport
from alh.watch.heal import Healer
from alh.watch.options import SentinelOptions
from alh.watch.sources.replicas import Replica
from alh.workload.plan import Plan
from alh.workload.prompt import Prompt
from alh.workload.spec import Spec

_UNNAMED = "replica without a suffix"
_TRIAL = "(trial)"  # the prompt type of the requests that come before any sentinel
_LONGEST_RETRY_S = 600.0


class FleetSentinels:
    def __init__(
        self,
        options: SentinelOptions,
        spec: Spec,
        session: aiohttp.ClientSession,
        clock: Clock,
        recorder: Recorder,
        interval_s: float,
    ) -> None:
        self._options = options
        self._spec = spec
        self._session = session
        self._clock = clock
        self._recorder = recorder
        self._interval_s = interval_s
        self._sweeps = Sweeps(recorder)
        self._healer = Healer(recorder, clock, options.heal_cooldown_s) if options.heal else None
        self._line_count = 0
        self._notices: set[str] = set()
        # By their digest. A copy of long prompts for each replica would take gigabytes.
        self._prompts: dict[str, tuple[Plan, list[list[Prompt]]]] = {}

    async def run(self, replicas: Sequence[Replica], unread: Container[str]) -> None:
        """`unread` names the replicas whose scrapes fail, for as long as they do."""
        store = self._recorder.store
        # A baseline is known by its line's name, which therefore stays when replicas are added later.
        if (unnamed := store.recall(_UNNAMED, str)) is None:
            store.remember(_UNNAMED, unnamed := replicas[0].name if len(replicas) == 1 else "")
            # The server is never known to be quiet, as it is around a soak's traffic.
            self._recorder.add(Event(observed_at=self._clock.now(), kind=EventKind.TRAFFIC_STARTED))
        async with asyncio.TaskGroup() as tasks:
            for replica in replicas:
                suffix = "" if replica.name == unnamed else f"@{replica.name}"
                tasks.create_task(self._serve(replica, suffix, unread))

    async def _serve(self, replica: Replica, suffix: str, unread: Container[str]) -> NoReturn:
        sender = await self._admit(replica, suffix, unread)
        while True:
            began_at = self._clock.now()
            pause_s = await sender.sweep()
            if self._healer:
                await self._healer.tend(sender)
            await self._clock.sleep_until(max(began_at + self._interval_s, self._clock.now() + pause_s))

    async def _admit(self, replica: Replica, suffix: str, unread: Container[str]) -> SentinelSender:
        """Waits for a replica that is down. A wrong setting ends the watch only if it shows at once."""
        said, retry_s = "", self._interval_s
        while True:
            try:
                sender = await self._sender(replica, suffix)
            except (NotReadyError, UsageError) as error:
                if isinstance(error, UsageError) and not said:
                    raise
                if said != str(error):
                    said = str(error)
                    self._recorder.note(f"{replica.name} takes no sentinels yet: {said}", self._clock.now())
                if replica.name not in unread:  # one that is down has its own alert
                    self._record_trial(suffix, said)
                # A wrong setting shows only after the trial requests, which no budget counts.
                is_wrong = isinstance(error, UsageError)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S) if is_wrong else self._interval_s
                await asyncio.sleep(retry_s)
            else:
                self._record_trial(suffix, None)
                return sender

    def _record_trial(self, suffix: str, error: str | None) -> None:
        """A success is recorded only after a failure, whose alert it ends, even in a later process."""
        store, name = self._recorder.store, _TRIAL + suffix
        key = f"{name} fails"
        if error or store.recall(key, bool):
            store.remember(key, error is not None)
            self._recorder.add(
                RequestRecord(timestamp=self._clock.now(), role=Role.WARMUP, prompt_type=name, error=error)
            )

    async def _sender(self, replica: Replica, suffix: str) -> SentinelSender:
        options, store = self._options, self._recorder.store
        transport = Transport(self._session, replica.endpoints[-1], self._clock)
        transport.withhold_messages()  # it serves other people's prompts
        server = Server(transport, await find_model(transport, options.model))
        for endpoint in replica.endpoints:
            if endpoint.metrics_url == endpoint.url + server.model.metrics_route:
                transport.endpoint = endpoint
        fit = await fit_workload(server, self._spec, options.seed)
        digest = f"{fit.plan.prompts_digest} {fit.plan.spec.sentinels.hot_prompts}"
        progress = store.recall(SenderState.key(replica.name), SenderState) or SenderState(digest)
        if progress.prompts_digest != digest:
            raise UsageError(
                f"the sentinels of {replica.name} are not those of the baseline in {store.folder}: "
                "the workload, the seed or the model's tokenizer changed; choose another --out"
            )
        if digest not in self._prompts:
            self._prompts[digest] = fit.plan, list(map(fit.plan.sentinels, range(fit.plan.spec.types.hot)))
        plan, sentinels = self._prompts[digest]
        fit = replace(fit, plan=plan)
        lines = list(lines_of(fit, sentinels, suffix))
        self._make_room(lines)
        for notice in fit.notices:
            if notice not in self._notices:  # a fleet's replicas are mostly alike
                self._notices.add(notice)
                self._recorder.note(f"{replica.name}: {notice}", self._clock.now())
        return SentinelSender(
            replica.name, fit, lines, progress, self._recorder, self._sweeps, options.tokens_per_hour
        )

    def _make_room(self, lines: Sequence[SentinelSet]) -> None:
        """Refuses sentinels that would never be sent, or never be judged."""
        least_tokens = 2 * max(line.cold_tokens(BASELINE_READINGS + 1) for line in lines)
        if self._options.tokens_per_hour < least_tokens:
            raise UsageError(f"these sentinels need a --sentinel-budget of at least {least_tokens}")
        if self._line_count + len(lines) > MAX_KEYS:
            raise UsageError(
                f"engines times hot types is past the limit of {MAX_KEYS:,}; share the replicas among several watches"
            )
        self._line_count += len(lines)
