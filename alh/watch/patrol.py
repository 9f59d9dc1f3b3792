"""`--workload`: sweeps every replica's sentinels, sends the twins that the detector asks for, and heals."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn

import aiohttp

from alh.errors import NotReadyError, UsageError
from alh.fitting import fit_workload
from alh.launch.server import Server
from alh.load.clock import Clock
from alh.load.survey import find_model
from alh.load.transport import Transport
from alh.records import Event, EventKind
from alh.watch.heal import damage_on, heal
from alh.watch.options import SentinelOptions
from alh.watch.recorder import Recorder
from alh.watch.replicas import Replica
from alh.watch.station import Progress, Station
from alh.workload.spec import Spec

_SWEEP = "sweep"
_REPLICAS_AT_ONCE = 16


class Patrol:
    def __init__(
        self,
        options: SentinelOptions,
        spec: Spec,
        session: aiohttp.ClientSession,
        clock: Clock,
        recorder: Recorder,
    ) -> None:
        self._options = options
        self._spec = spec
        self._session = session
        self._clock = clock
        self._recorder = recorder
        self._stations: dict[str, Station] = {}
        self._absent: set[str] = set()
        self._turns = asyncio.Semaphore(_REPLICAS_AT_ONCE)
        self._sweep = recorder.store.recall(_SWEEP, int) or 0

    async def run(self, replicas: Sequence[Replica], interval_s: float) -> NoReturn:
        # A name stays for good, since a baseline is known by it.
        is_alone = len(replicas) == 1 and not self._sweep
        # The server is never known to be quiet, as it is around a soak's traffic.
        self._recorder.add(Event(observed_at=self._clock.now(), kind=EventKind.TRAFFIC_STARTED))
        while True:
            began_at = self._clock.now()
            async with asyncio.TaskGroup() as tasks:
                for replica in replicas:
                    if replica.name not in self._stations:
                        tasks.create_task(self._admit(replica, "" if is_alone else f"@{replica.name}"))
            await self._sweep_those_due()
            if self._options.heal:
                await self._heal_one()
            await self._clock.sleep_until(began_at + interval_s)

    def _next_sweep(self) -> int:
        self._sweep += 1
        self._recorder.store.remember(_SWEEP, self._sweep)
        return self._sweep

    async def _admit(self, replica: Replica, suffix: str) -> None:
        """A replica that is down is tried again in each round. One that refuses the first round ends the watch."""
        transport = Transport(self._session, replica.endpoints[-1], self._clock)
        try:
            async with self._turns:
                server = Server(transport, await find_model(transport, self._options.model))
                fit = await fit_workload(server, self._spec, self._options.seed)
        except (NotReadyError, UsageError) as error:
            if isinstance(error, UsageError) and not self._sweep and replica.name not in self._absent:
                raise
            if replica.name not in self._absent:
                self._absent.add(replica.name)
                self._recorder.note(f"{replica.name} takes no sentinels yet: {error}", self._clock.now())
            return
        digest = fit.plan.prompts_digest
        progress = self._recorder.store.recall(Station.key(replica.name), Progress) or Progress(
            suffix, digest
        )
        if progress.prompts_digest != digest:
            raise UsageError(
                f"the sentinels of {replica.name} are not those of the baseline in {self._recorder.store.folder}: "
                "the workload, the seed or the model's tokenizer changed; choose another --out"
            )
        for notice in fit.notices + fit.known_bugs():
            self._recorder.note(notice, self._clock.now())
        station = Station(replica.name, fit, progress, self._recorder, self._options.tokens_per_hour)
        self._stations[replica.name] = station

    async def _sweep_those_due(self) -> None:
        async def visit(station: Station) -> None:
            async with self._turns:
                await station.sweep(sweep)
                for name in self._recorder.wants_twins():
                    if name in station.lines:
                        await station.send_twin(name, sweep)

        if due := [station for station in self._stations.values() if station.due_at <= self._clock.now()]:
            sweep = self._next_sweep()
            async with asyncio.TaskGroup() as tasks:
                for station in due:
                    tasks.create_task(visit(station))
            self._recorder.flush()

    async def _heal_one(self) -> None:
        """One replica in a round, so that a fleet never loses its caches together."""
        for station in self._stations.values():
            healed_at = station.progress.healed_at
            if healed_at is not None and self._clock.now() - healed_at < self._options.heal_cooldown_s:
                continue
            damage = damage_on(station, self._recorder)
            if damage and station.can_afford(list(damage)):
                return await heal(station, self._recorder, self._next_sweep)
