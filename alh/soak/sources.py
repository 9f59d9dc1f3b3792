"""What a soak records on one start of the engine: its own requests, the server's metrics, pulses and the audit."""

import asyncio
from dataclasses import dataclass
from typing import NoReturn

from alh.launch.plugin import PluginSetup
from alh.launch.process import EngineProcess
from alh.load.client import Client
from alh.model.records import EventKind, Pulse
from alh.run.fitting import Fit
from alh.run.recorder import Recorder, Source
from alh.run.tasks import first_to_end
from alh.soak.options import SoakOptions
from alh.soak.phases import Phases
from alh.soak.progress import SoakProgress
from alh.soak.scrapes import Scrapes
from alh.soak.watchdog import PULSE_S

_FLUSH_S = 0.5


@dataclass(frozen=True)
class EngineSource:
    fit: Fit
    options: SoakOptions
    progress: SoakProgress

    async def run(self, sink: Recorder) -> None:
        """Cancelling it keeps the records so far. Requests in flight get none, so they are still to be sent."""
        server, client = self.fit.server, self.fit.client(sink.add)
        for kind, message in self.fit.blind_spots():
            sink.event(kind, message)
        phases = Phases(self.fit, self.options, self.progress, client, sink)
        monitors: list[Source] = [Scrapes(client), _Pulses(client, server.process)]
        if server.plugin:
            monitors.append(audit := _Audit(client, server.plugin))
        try:
            await first_to_end(
                phases.run(), *(monitor.run(sink) for monitor in monitors), sink.keep_recording(_FLUSH_S)
            )
        finally:
            if server.plugin:
                audit.collect(sink)
            for note in (
                _estimate_note(client),
                *(replica.hang_up_note() for replica in server.replicas),
                phases.sentinels.cost_note(),
                server.plugin and server.plugin.audit_summary(),
            ):
                if note:
                    sink.event(EventKind.NOTICE, note)


@dataclass(frozen=True)
class _Pulses:
    client: Client
    engine: EngineProcess | None

    async def run(self, sink: Recorder) -> NoReturn:
        client = self.client
        while True:
            await asyncio.sleep(PULSE_S)
            # Walking a process tree takes milliseconds, in which requests may fall due.
            memory_bytes = await asyncio.to_thread(self.engine.memory_bytes) if self.engine else None
            pulse = Pulse(
                observed_at=client.clock.now(),
                in_flight=client.in_flight,
                silent_s=client.silent_s,
                silent_source=client.silent_source,
                engine_memory_bytes=memory_bytes,
            )
            sink.add(pulse)


@dataclass(frozen=True)
class _Audit:
    client: Client
    plugin: PluginSetup

    async def run(self, sink: Recorder) -> NoReturn:
        while True:
            await asyncio.sleep(_FLUSH_S)
            self.collect(sink)

    def collect(self, sink: Recorder) -> None:
        for event in self.plugin.new_events(self.client.clock.now()):
            sink.add(event)


def _estimate_note(client: Client) -> str | None:
    if (estimator := client.estimator) and not (estimator.confirmed or estimator.unusable):
        return (
            "The server's counters could not confirm the steps that were counted from stream chunks: "
            "they were missing, held other clients' traffic, or covered too few requests."
        )
    return None
