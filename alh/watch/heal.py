"""`--heal`: resets a replica's prefix cache where fresh twins have shown it damaged, and checks the result."""

import asyncio
from collections.abc import Callable

import aiohttp
import msgspec

from alh.analysis.verdict import Finding
from alh.load.endpoint import describe_failure, read_at_most
from alh.load.transport import Transport
from alh.records import Event, EventKind, RequestRecord
from alh.watch.recorder import Recorder
from alh.watch.station import Station

# A server with any request running refuses a plain reset. This one puts them back in the queue first.
_ROUTE = "/reset_prefix_cache?reset_running_requests=true"
_ATTEMPTS = 5
_RETRY_S = 1.0
_TIMEOUT_S = 60
_ANSWER_BYTES = 4096
_READINGS = 3  # that the detector may take to be sure of a recovery


class _Answer(msgspec.Struct):
    success: bool = True


def damage_on(station: Station, recorder: Recorder) -> dict[str, Finding]:
    """The open alerts of its lines that a fresh twin has confirmed."""
    return {
        finding.prompt_type: finding
        for finding in recorder.open_alerts
        if finding.prompt_type in station.lines and finding.cache_damaged and finding.fresh_twin is not None
    }


async def heal(station: Station, recorder: Recorder, next_sweep: Callable[[], int]) -> None:
    transport = station.fit.server.transport
    damage, now = damage_on(station, recorder), transport.clock.now
    station.progress.healed_at = now()
    station.save()
    recorder.flush()  # the cooldown holds even if alh dies next
    if problem := await _reset(transport):
        return recorder.note(f"{station.name}: its prefix cache could not be reset ({problem}).", now())
    message = f"{station.name}: alh reset its prefix cache."
    recorder.display.phase(message)
    recorder.add(Event(observed_at=now(), kind=EventKind.CACHE_RESET, message=message))
    station.forget_twins()

    lengths: dict[str, float | None] = {}
    for _ in range(_READINGS):
        sweep = next_sweep()
        for name in damage_on(station, recorder):
            lengths[name] = _length(await station.read(name, sweep)) or lengths.get(name)
        recorder.flush()
    remaining = damage_on(station, recorder)
    for name, finding in damage.items():
        outcome = _outcome(finding, lengths.get(name), name not in remaining)
        recorder.note(f"{name}: after alh reset the prefix cache of {station.name}, {outcome}.", now())


def _length(records: list[RequestRecord]) -> float | None:
    steps = sum(record.spec_steps or 0 for record in records)
    return 1 + sum(record.accepted_tokens or 0 for record in records) / steps if steps else None


def _outcome(finding: Finding, length: float | None, recovered: bool) -> str:
    if length is None:
        return "its sentinels gave no acceptance length to check"
    levels = f"{length:.2f} (damaged {finding.current:.2f}, baseline {finding.baseline:.2f})"
    if recovered:
        return f"acceptance length came back to {levels}"
    return (
        f"acceptance length was still only {levels}; the damage may outlive a reset, so restart the replica"
    )


async def _reset(transport: Transport) -> str | None:
    """Returns what went wrong."""
    endpoint = transport.endpoint
    for attempt in range(_ATTEMPTS):
        await asyncio.sleep(_RETRY_S if attempt else 0)
        try:
            async with transport.session.post(
                endpoint.url + _ROUTE,
                headers=endpoint.headers_for(endpoint.url),
                timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S),
                allow_redirects=False,
            ) as response:
                body = await read_at_most(response, _ANSWER_BYTES)
            if response.status == 404:
                return "HTTP 404; vLLM has that route only with VLLM_SERVER_DEV_MODE=1"
            if response.status != 200:
                return f"HTTP {response.status}"
            # Older releases answer with nothing, whatever happened.
            if not body or msgspec.json.decode(body, type=_Answer).success:
                return None
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            return endpoint.printable(describe_failure(error))
    return f"it refused {_ATTEMPTS} times, with blocks still in use"
