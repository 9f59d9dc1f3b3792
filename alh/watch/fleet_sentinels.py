"""`--workload`: gives each replica a sender, which goes at its own pace, so that a hung one delays no other."""

import asyncio
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import aiohttp

from alh.analysis.windows.table import MAX_KEYS
from alh.errors import NotReadyError, UsageError
from alh.launch.server import Server, front_of
from alh.model.records import EventKind, RequestRecord, Role
from alh.run.fitting import Fit, fit_workload
from alh.run.recorder import Recorder
from alh.sentinels.sentinel_set import SentinelSet
from alh.server.clock import Clock
from alh.server.discovery import find_model
from alh.server.transport import Transport
from alh.watch.heal import Healer
from alh.watch.replica_sentinels import BASELINE_READINGS, ReplicaProgress, ReplicaSentinels, sets_of
from alh.watch.sources.options import SentinelOptions
from alh.watch.sources.replicas import Replica
from alh.workload.plan import Plan
from alh.workload.prompt import Prompt
from alh.workload.spec import Spec

_UNNAMED = "replica without a suffix"
_TRIAL = "(trial)"  # the prompt type of the requests that come before any sentinel
_LONGEST_RETRY_S = 600.0


@dataclass
class FleetSentinels:
    options: SentinelOptions
    spec: Spec
    session: aiohttp.ClientSession
    clock: Clock
    recorder: Recorder
    interval_s: float

    def __post_init__(self) -> None:
        self._healer = Healer(self.recorder, self.clock, self.options.heal_cooldown_s)
        self._set_count = 0
        self._notices: set[str] = set()
        # By their digest. A copy of long prompts for each replica would take gigabytes.
        self._prompts: dict[str, tuple[Plan, list[list[Prompt]]]] = {}

    async def run(self, replicas: Sequence[Replica], unread: Container[str]) -> None:
        """`unread` names the replicas whose scrapes fail, for as long as they do."""
        state = self.recorder.state
        # A baseline is known by its set's name, which therefore stays when replicas are added later.
        if (unnamed := state.recall(_UNNAMED, str)) is None:
            state.remember(_UNNAMED, unnamed := replicas[0].name if len(replicas) == 1 else "")
            # The server is never known to be quiet, as it is around a soak's traffic.
            self.recorder.event(EventKind.TRAFFIC_STARTED)
        async with asyncio.TaskGroup() as tasks:
            for replica in replicas:
                suffix = "" if replica.name == unnamed else f"@{replica.name}"
                tasks.create_task(self._serve(replica, suffix, unread))

    async def _serve(self, replica: Replica, suffix: str, unread: Container[str]) -> NoReturn:
        sender = await self._admit(replica, suffix, unread)
        while True:
            began_at = self.clock.now()
            pause_s = await sender.send_round()
            if self.options.heal:
                await self._healer.tend(sender)
            await self.clock.sleep_until(max(began_at + self.interval_s, self.clock.now() + pause_s))

    async def _admit(self, replica: Replica, suffix: str, unread: Container[str]) -> ReplicaSentinels:
        """Waits for a replica that is down. A wrong setting ends the watch only if it shows at once."""
        said, retry_s = "", self.interval_s
        while True:
            try:
                sender = await self._sender(replica, suffix)
            except (NotReadyError, UsageError) as error:
                if isinstance(error, UsageError) and not said:
                    raise
                if said != str(error):
                    said = str(error)
                    self.recorder.note(f"{replica.name} takes no sentinels yet: {said}")
                if replica.name not in unread:  # one that is down has its own alert
                    self._record_trial(suffix, said)
                # A wrong setting shows only after the trial requests, which no budget counts.
                is_wrong = isinstance(error, UsageError)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S) if is_wrong else self.interval_s
                await asyncio.sleep(retry_s)
            else:
                self._record_trial(suffix, None)
                return sender

    def _record_trial(self, suffix: str, error: str | None) -> None:
        """A success is recorded only after a failure, whose alert it ends, even in a later process."""
        state, name = self.recorder.state, _TRIAL + suffix
        key = f"{name} fails"
        if error or state.recall(key, bool):
            state.remember(key, error is not None)
            self.recorder.add(
                RequestRecord(timestamp=self.clock.now(), role=Role.WARMUP, prompt_type=name, error=error)
            )

    async def _survey(self, replica: Replica) -> Fit:
        transport = Transport(self.session, replica.endpoints[-1], self.clock)
        transport.withhold_messages()  # it serves other people's prompts
        server = Server(transport, await find_model(transport, self.options.model))
        if len(replica.endpoints) > 1:  # otherwise the user has said where an engine's metrics are
            server = replace(server, front=await front_of(transport, server.model))
        for endpoint in replica.endpoints:
            if endpoint.metrics_url == endpoint.url + server.model.dialect.metrics_route:
                transport.endpoint = endpoint
        return await fit_workload(server, self.spec, self.options.seed)

    async def _sender(self, replica: Replica, suffix: str) -> ReplicaSentinels:
        options, state, fit = self.options, self.recorder.state, await self._survey(replica)
        digest = f"{fit.plan.prompts_digest} {fit.plan.spec.sentinels.hot_prompts}"
        progress = state.recall(ReplicaProgress.key(replica.name), ReplicaProgress) or ReplicaProgress(digest)
        if progress.prompts_digest != digest:
            raise UsageError(
                f"the sentinels of {replica.name} are not those of the baseline in {state.folder}: "
                "the workload, the seed or the model's tokenizer changed; choose another --out"
            )
        if digest not in self._prompts:
            self._prompts[digest] = fit.plan, list(map(fit.plan.sentinels, range(fit.plan.spec.types.hot)))
        plan, sentinels = self._prompts[digest]
        fit = replace(fit, plan=plan)
        sets = list(sets_of(fit, sentinels, suffix))
        self._make_room(sets)
        if not fit.survey.gives_exact_counts:
            self.recorder.event(EventKind.COUNTS_ADVICE, fit.dialect.counts_advice)
        for notice in fit.notices:
            if notice not in self._notices:  # a fleet's replicas are mostly alike
                self._notices.add(notice)
                self.recorder.note(f"{replica.name}: {notice}")
        return ReplicaSentinels(
            replica.name, fit, sets, progress, self.recorder, options.tokens_per_hour, suffix
        )

    def _check_budget(self, sets: Sequence[SentinelSet]) -> None:
        least_tokens = 2 * max(each.cold_tokens(BASELINE_READINGS + 1) for each in sets)
        if self.options.tokens_per_hour < least_tokens:
            raise UsageError(f"these sentinels need a --sentinel-budget of at least {least_tokens}")

    def _make_room(self, sets: Sequence[SentinelSet]) -> None:
        """Refuses sentinels that would never be sent, or never be judged."""
        self._check_budget(sets)
        if self._set_count + len(sets) > MAX_KEYS:
            raise UsageError(
                f"engines times hot types is past the limit of {MAX_KEYS:,}; share the replicas among several watches"
            )
        self._set_count += len(sets)
