"""Simulated vLLM replicas for the benchmarks and tests of `alh watch`: as scrapes, or as real metrics pages."""

import math
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from aiohttp import web
from aiohttp.test_utils import TestServer

from alh.alerts.options import OutletOptions
from alh.model.records import RunInfo, Scrape
from alh.report.live import LiveDisplay
from alh.run.outlets import Outlets
from alh.run.recorder import Recorder
from alh.store.rollup import Limits, WatchStore

DAY_S = 86_400
PAGE = Path(__file__).parents[1] / "tests/server/captures/0.32.0-metrics.txt"
NAMES = {
    "vllm:spec_decode_num_drafts_total": "spec_steps",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
    "vllm:prefix_cache_queries_total": "cache_queried_tokens",
    "vllm:prefix_cache_hits_total": "cache_hit_tokens",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "output_tokens",
    "vllm:request_success_total": "finished_requests",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:time_to_first_token_seconds_sum": "ttft_sum_s",
    "vllm:time_to_first_token_seconds_count": "ttft_count",
    "vllm:request_time_per_output_token_seconds_sum": "tpot_sum_s",
    "vllm:request_time_per_output_token_seconds_count": "tpot_count",
    "vllm:num_requests_running": "running",
    "process_resident_memory_bytes": "memory_bytes",
    "process_start_time_seconds": "engine_started_at",
}
_STEPS_PER_REQUEST = 100
_PROMPT_TOKENS = 2000


@dataclass
class Replica:
    """Its load follows the day, from 1 to 5 requests a second, and its latency follows the load."""

    name: str
    started_at: float
    length: float = 3.0  # of acceptance
    is_idle: bool = False
    is_stalled: bool = False
    _counters: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._random = Random(self.name)
        self._read_at = self.started_at

    def restart(self, now: float) -> None:
        self.started_at = self._read_at = now
        self._counters.clear()

    def scrape(self, now: float) -> Scrape:
        seconds, self._read_at = now - self._read_at, now
        rate = 3 + 2 * math.sin(2 * math.pi * (now - seconds / 2) / DAY_S)
        requests = 0 if self.is_idle or self.is_stalled else rate * seconds

        def about(mean: float, spread: float) -> float:
            """The sum over its requests, each of which has this relative spread."""
            return requests * mean * math.exp(self._random.gauss(0, spread / math.sqrt(requests + 1)))

        steps = requests * _STEPS_PER_REQUEST
        accepted = about(_STEPS_PER_REQUEST * (self.length - 1), 0.3)
        self._counters.update(
            spec_steps=steps,
            accepted_tokens=accepted,
            output_tokens=steps + accepted,
            prompt_tokens=requests * _PROMPT_TOKENS,
            cache_queried_tokens=requests * _PROMPT_TOKENS,
            cache_hit_tokens=about(0.7 * _PROMPT_TOKENS, 0.4),
            finished_requests=requests,
            preemptions=0.0,
            ttft_count=requests,
            ttft_sum_s=about(0.1 + 0.03 * rate, 0.8),
            tpot_count=requests,
            tpot_sum_s=about(0.01 + 0.002 * rate, 0.3),
        )
        return Scrape(
            observed_at=now,
            source=self.name,
            engine="0",
            running=0.0 if self.is_idle else round(4 * rate),
            memory_bytes=2e9 + self._random.uniform(0, 1e7),
            engine_started_at=self.started_at,
            **self._counters,
        )


class Page:
    """The page of a real vLLM, whole, with a scrape's values in place of its own."""

    def __init__(self) -> None:
        text = PAGE.read_text().replace("%", "%%")
        for name, attribute in NAMES.items():
            text = re.sub(rf"(?m)^({name}(?:{{.*}})?) .*", rf"\1 %({attribute})r", text, count=1)
        self._template = text

    def of(self, scrape: Scrape) -> str:
        return self._template % {attribute: getattr(scrape, attribute) for attribute in NAMES.values()}


@asynccontextmanager
async def serving(routes: Iterable[web.RouteDef], port: int = 0) -> AsyncIterator[str]:
    """The address, on loopback."""
    app = web.Application()
    app.add_routes(routes)
    server = TestServer(app, port=port)
    await server.start_server(access_log=None, shutdown_timeout=0.01)
    async with server:
        yield f"{server.host}:{server.port}"


@asynccontextmanager
async def recording(
    folder: Path, limits: Limits | None = None, outlets: Outlets | None = None, source: str = "--url"
) -> AsyncIterator[Recorder]:
    """All of a watch of `folder` but its source, so that records can bear any time."""
    info = RunInfo(
        alh_version="",
        started_at=0,
        duration_s=0,
        seed=0,
        workload_name="",
        workload={"watch": source, "policy": {"resolve_alerts": True}},
        prompts_digest="",
        workload_digest="",
        url="",
        model="",
    )
    outlets = outlets or Outlets(OutletOptions(), command="watch", run="simulation", notice=print)
    with (
        WatchStore(folder, info, limits) as store,
        Recorder(store, outlets, LiveDisplay.silent()) as recorder,
    ):
        await recorder.replay()
        recorder.go_live()
        yield recorder
