"""`--heal`: resets a replica's prefix cache where fresh twins have shown it damaged, and checks the result."""

import asyncio
import math
from collections.abc import Mapping

import aiohttp
import msgspec

from alh.model.records import Event, EventKind, RequestRecord, Scrape
from alh.model.verdict import Finding, Signal
from alh.run.recorder import Recorder
from alh.server.clock import Clock
from alh.server.dialects import Dialect, Vllm
from alh.server.dialects.vllm_bugs import SAFE_REQUEUE_RELEASE, may_die_of_requeueing
from alh.server.discovery import schedules_in_step, server_version
from alh.server.endpoint import describe_failure, read_at_most
from alh.server.metrics import read_counters, read_metrics
from alh.server.transport import Transport
from alh.watch.replica_sentinels import ReplicaSentinels

_ATTEMPTS = 5
_RETRY_S = 1.0
_IDLE_LOOKS = 60
_TIMEOUT_S = 60
_ANSWER_BYTES = 4096
_READINGS = 3  # that the detector may take to be sure of a recovery
_FLEET_GAP_S = 60.0  # for one replica to refill its cache before the next loses its own
_FUTILE_COOLDOWN_S = 86_400.0  # where the only damage is what a reset has already failed to mend


class Healer:
    def __init__(self, recorder: Recorder, clock: Clock, cooldown_s: float) -> None:
        self._recorder = recorder
        self._now = clock.now
        self._cooldown_s = cooldown_s
        self._free_at = 0.0

    async def tend(self, sender: ReplicaSentinels) -> None:
        """One replica at a time, so that a fleet never loses its caches together."""
        damage, progress = sender.damage, sender.progress
        progress.unhealed &= damage.keys()
        wait_s = max(self._cooldown_s, _FUTILE_COOLDOWN_S if damage.keys() <= progress.unhealed else 0)
        free_at = max(self._free_at, 0 if progress.reset_at is None else progress.reset_at + wait_s)
        if damage and self._now() >= free_at and sender.can_afford(list(damage)):
            self._free_at = math.inf
            await self._heal(sender, damage)
            self._free_at = self._now() + min(_FLEET_GAP_S, self._cooldown_s)

    async def _heal(self, sender: ReplicaSentinels, damage: Mapping[str, Finding]) -> None:
        recorder, now = self._recorder, self._now
        sender.progress.reset_at = now()
        sender.save()
        await recorder.flush()  # the cooldown holds even if alh dies next
        if problem := await reset_cache(sender.transport, sender.dialect):
            recorder.note(f"{sender.name}: its prefix cache could not be reset ({problem}).", now())
            return
        message = f"{sender.name}: alh reset its prefix cache."
        recorder.display.phase(message)
        recorder.add(Event(observed_at=now(), kind=EventKind.CACHE_RESET, message=message))
        sender.budget.forget_twins()

        readings: dict[str, list[RequestRecord]] = {}
        for _ in range(_READINGS):
            if remaining := list(sender.damage):
                readings |= await sender.read(remaining)
                await recorder.flush()
        sender.progress.unhealed = sender.damage.keys() & readings.keys()
        sender.save()
        for name, finding in damage.items():
            outcome = _outcome(finding, _length(readings.get(name, [])), name not in sender.damage)
            recorder.note(f"{name}: after alh reset the prefix cache of {sender.name}, {outcome}.", now())


def _length(records: list[RequestRecord]) -> float | None:
    steps = sum(record.spec_steps or 0 for record in records)
    return 1 + sum(record.accepted_tokens or 0 for record in records) / steps if steps else None


def _outcome(finding: Finding, length: float | None, recovered: bool) -> str:
    if finding.signal is Signal.OUTPUT:
        return "its text came back" if recovered else "its text was still wrong, so restart the replica"
    if length is None:
        return "its sentinels gave no acceptance length to check"
    levels = f"{length:.2f} (damaged {finding.current:.2f}, baseline {finding.baseline:.2f})"
    if recovered:
        return f"acceptance length came back to {levels}"
    return (
        f"acceptance length was still only {levels}; the damage may outlive a reset, so restart the replica"
    )


async def reset_cache(transport: Transport, dialect: Dialect) -> str | None:
    """Returns what went wrong."""
    endpoint = transport.endpoint
    counters = await read_counters(transport)
    is_fragile = isinstance(dialect, Vllm) and await _may_die_of_requeueing(transport, counters)
    if (route := dialect.reset_route(bool(counters.external_hit_tokens), requeues=not is_fragile)) is None:
        return dialect.reset_advice
    if is_fragile and not await _falls_idle(transport):
        return (
            f"it was never idle, and before {SAFE_REQUEUE_RELEASE} a reset under load can crash a vLLM that "
            "speculates with async scheduling; drain it, or restart it"
        )
    for attempt in range(_ATTEMPTS):
        await asyncio.sleep(_RETRY_S if attempt else 0)
        try:
            async with transport.session.post(
                endpoint.url + route,
                headers=endpoint.headers_for(endpoint.url),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
                allow_redirects=False,
            ) as response:
                body = await read_at_most(response, _ANSWER_BYTES)
            if response.status == 404:
                return f"HTTP 404; {dialect.reset_advice}"
            if not dialect.reset_is_refused(response.status, body):
                return None if response.status == 200 else f"HTTP {response.status}"
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            return endpoint.printable(describe_failure(error))
    return f"it refused {_ATTEMPTS} times, as it does with blocks still in use (HTTP {response.status})"


async def _may_die_of_requeueing(transport: Transport, counters: Scrape) -> bool:
    may_speculate = counters.spec_steps is not None or counters.output_tokens is None
    return (
        may_speculate
        and may_die_of_requeueing(await server_version(transport))
        and not await schedules_in_step(transport)
    )


async def _falls_idle(transport: Transport) -> bool:
    for _ in range(_IDLE_LOOKS):
        page = await read_metrics(transport.session, transport.endpoint, transport.clock)
        if not any(scrape.running for scrape in page.scrapes):
            return True
        await asyncio.sleep(_RETRY_S)
    return False
