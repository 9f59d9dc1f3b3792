"""What ends a soak's phases against their will: an engine that exits, and a server that answers nothing."""

import asyncio
import math

from alh.launch.process import EngineProcess
from alh.load.client import Client
from alh.model.records import Event, EventKind

PULSE_S = 1.0
DRAIN_S = 30.0  # for the requests that are in flight when the time is up
_WATCH_S = 0.2
_LEAST_STALL_SHARE = 0.25
_TIMES_LONGEST_SILENCE = 10
_LONE_REQUEST_STALLS = 5  # one long prompt can take minutes, and no other request shows that the engine lives


class Watchdog:
    def __init__(self, client: Client, process: EngineProcess | None, stall_s: float) -> None:
        self.traffic_ends_at: float | None = None
        self.sends_known_prompts = False  # which have been answered before, so their pauses are known
        self._client = client
        self._process = process
        self._stall_s = stall_s
        self._longest_silence_s = 0.0  # that the server came back from, short of a stall

    async def until_server_is_lost(self) -> Event:
        """A hung server gets the whole of the traffic's time to recover."""
        clock, was_silent_s = self._client.clock, 0.0
        while True:
            await asyncio.sleep(_WATCH_S)
            if self._process and (status := self._process.exit_status) is not None:
                message = f"The engine exited with status {status}; its log is {self._process.log_path}."
                return Event(observed_at=clock.now(), kind=EventKind.ENGINE_EXITED, message=message)
            if (silent_s := self._client.silent_s) < was_silent_s < self._stall_s:
                self._longest_silence_s = max(self._longest_silence_s, was_silent_s)
            was_silent_s = silent_s
            idle_s = min(silent_s, clock.now() - self._client.prefills.seen_at)
            if idle_s > self._patience_s() + 2 * PULSE_S:  # by then a pulse has shown it
                return Event(observed_at=clock.now(), kind=EventKind.HUNG)

    async def until_drain_is_over(self, ends_at: float) -> None:
        """A slow server is cut short. One that has been silent since the end is left to be called hung."""
        clock = self._client.clock
        await clock.sleep_until(ends_at + DRAIN_S)
        while self._client.silent_s > clock.now() - ends_at:
            await clock.sleep_until(clock.now() + _WATCH_S)

    def _patience_s(self) -> float:
        if self.traffic_ends_at is not None and self._client.clock.now() < self.traffic_ends_at:
            return math.inf
        if self._client.most_silent.in_flight == 1 and not self.sends_known_prompts:
            return _LONE_REQUEST_STALLS * self._stall_s
        if self.traffic_ends_at is None:
            return self._stall_s
        # The run has shown how long this server's pauses are, so it need not overrun by a whole stall.
        unheard_of_s = _TIMES_LONGEST_SILENCE * self._longest_silence_s
        return min(self._stall_s, max(_LEAST_STALL_SHARE * self._stall_s, unheard_of_s))
