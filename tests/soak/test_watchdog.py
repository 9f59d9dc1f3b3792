"""One long prefill is no hang."""

import asyncio
from types import SimpleNamespace

import pytest

from alh.load.client import Prefills
from alh.model.records import EventKind, Role, Scrape
from alh.soak import watchdog
from tests.fake_server import client_of, serving
from tests.load.wiring import PROMPT


class Silent:
    """A client whose requests get no token, on a clock that goes ten seconds at each look."""

    def __init__(self, in_flight, usage_rises_for_s, tokens_per_s):
        self.most_silent, self.prefills = SimpleNamespace(in_flight=in_flight), Prefills()
        self.clock, self._now = SimpleNamespace(now=lambda: self._now), 0
        self._rises_for_s, self._tokens_per_s = usage_rises_for_s, tokens_per_s

    @property
    def silent_s(self):
        self._now += 10
        usage, tokens = min(self._now, self._rises_for_s) / 1000, self._now * self._tokens_per_s
        self.prefills.add(Scrape(observed_at=self._now, kv_cache_usage=usage, output_tokens=tokens))
        return self._now


@pytest.mark.parametrize(
    ("in_flight", "usage_rises_for_s", "tokens_per_s", "hung_at_s"),
    [(3, 0, 0, 70), (1, 0, 0, 310), (3, 500, 0, 570), (3, 500, 9, 70)],
    ids=["several", "a lone request", "KV usage rises", "for other clients"],
)
async def test_when_silence_is_a_hang(in_flight, usage_rises_for_s, tokens_per_s, hung_at_s, monkeypatch):
    monkeypatch.setattr(watchdog, "_WATCH_S", 0)
    client = Silent(in_flight, usage_rises_for_s, tokens_per_s)
    event = await watchdog.Watchdog(client, None, stall_s=60).until_server_is_lost()
    assert (event.kind, event.observed_at) == (EventKind.HUNG, hung_at_s)


async def test_a_time_out_does_not_end_the_silence():
    async with serving(healthy_requests=0) as server, client_of(server, [], timeout_s=0.05) as client:
        first = await client.send(PROMPT, Role.WARMUP)
        second = asyncio.create_task(client.send(PROMPT, Role.WARMUP))
        await asyncio.sleep(0)
        assert client.silent_s >= first.latency_s
        await second
