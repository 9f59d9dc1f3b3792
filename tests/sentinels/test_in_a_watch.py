"""`--workload` and `--heal`, against a scripted server."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from aiohttp import web
from msgspec.structs import replace

from alh.errors import UsageError
from alh.sentinels.budget import HourlySpending
from alh.watch.sources.options import SentinelOptions
from alh.workload.generated import GeneratedPlan
from benchmarks.watch_replicas import serving
from tests.fake_server import FakeServer, event
from tests.watch.watching import stored, watching

WORKLOAD = str(Path(__file__).parents[1] / "watch/sentinels.yaml")
HEALING = SentinelOptions(workload=WORKLOAD, heal=True, tokens_per_hour=10**8)
ROUNDS = "SELECT DISTINCT sweep FROM requests WHERE sweep > 0"


@dataclass
class Rotting(FakeServer):
    """While it is damaged, its acceptance length is 1.2 and not 3, except under a cache salt."""

    is_damaged: bool = False
    reset_helps: bool = True
    reset_status: int = 200
    resets: int = 0

    def stream(self, text, body):
        yield from super().stream(text, body)
        if self.is_damaged and "cache_salt" not in body:
            counts = {"num_spec_steps": 20, "num_accepted_draft_tokens": 4}
            yield event(choices=[], metrics={"speculative_decoding": counts})

    async def reset(self, _):
        self.resets += 1
        self.is_damaged &= not (self.reset_helps and self.reset_status == 200)
        return web.json_response({"success": True}, status=self.reset_status)


@asynccontextmanager
async def urls_of(*servers):
    routes = [
        route
        for index, server in enumerate(servers)
        for route in (
            web.get(f"/{index}/v1/models", server.models),
            web.post(f"/{index}/v1/completions", server.complete),
            web.post(f"/{index}/reset_prefix_cache", server.reset),
        )
    ]
    async with serving(routes) as address:
        yield tuple(f"{address}/{index}" for index in range(len(servers)))


async def rounds(watch, folder, count):
    wanted = len(stored(folder, ROUNDS)) + count
    await watch.until(lambda: len(stored(folder, ROUNDS)) >= wanted)


async def test_damage_is_named_by_replica_and_left_alone_without_heal(tmp_path):
    well, rotting, hung = Rotting(), Rotting(), Rotting(healthy_requests=10)
    options = SentinelOptions(workload=WORKLOAD, tokens_per_hour=10**8)
    async with (
        urls_of(well, rotting, hung) as urls,
        watching(tmp_path, urls=urls, sentinels=options) as watch,
    ):
        await rounds(watch, tmp_path, 3)
        rotting.is_damaged = True
        await watch.says("ALERT")
        await rounds(watch, tmp_path, 3)
    [finding] = watch.verdict.findings
    assert (finding.prompt_type, finding.cache_damaged) == (f"type-00@{urls[1]}", True)
    assert rotting.resets == 0


async def test_one_replica_is_healed_at_a_time_and_a_restart_keeps_its_cooldown(tmp_path):
    servers = Rotting(), Rotting()
    async with urls_of(*servers) as urls:
        async with watching(tmp_path, urls=urls, sentinels=HEALING) as watch:
            await rounds(watch, tmp_path, 3)
            for server in servers:
                server.is_damaged = True
            await watch.says("came back to 3.00 (damaged 1.20, baseline 3.00)")
            await watch.says("ALERT", times=2)
            await rounds(watch, tmp_path, 3)
        waiting, healed = sorted(servers, key=lambda server: server.resets)
        assert (waiting.resets, healed.resets) == (0, 1)
        healed.is_damaged = True
        baselines = stored(tmp_path, "SELECT count(*) FROM requests WHERE sweep = 0")
        async with watching(tmp_path, urls=urls, sentinels=HEALING) as watch:
            await watch.says("came back")
            await watch.says("ALERT")
            await rounds(watch, tmp_path, 3)
    assert (waiting.resets, healed.resets) == (1, 1)
    assert stored(tmp_path, "SELECT count(*) FROM requests WHERE sweep = 0") == baselines


async def test_damage_that_outlives_a_reset_is_said_to_and_not_reset_again(tmp_path):
    server = Rotting(reset_helps=False)
    options = SentinelOptions(workload=WORKLOAD, heal=True, heal_cooldown_s=0.001, tokens_per_hour=10**8)
    async with urls_of(server) as urls, watching(tmp_path, urls=urls, sentinels=options) as watch:
        await rounds(watch, tmp_path, 3)
        server.is_damaged = True
        await watch.says("still only 1.20")
        await rounds(watch, tmp_path, 5)
    assert (server.resets, watch.verdict.findings[0].resolved_at_s) == (1, None)


async def test_a_server_without_the_route_is_explained(tmp_path):
    server = Rotting(is_damaged=True, reset_status=404)
    async with urls_of(server) as urls, watching(tmp_path, urls=urls, sentinels=HEALING) as watch:
        await watch.says("VLLM_SERVER_DEV_MODE=1")
    assert "cache_reset" not in stored(tmp_path, "SELECT kind FROM events")


async def test_a_baseline_that_was_taken_with_damage_is_taken_again(tmp_path):
    server = Rotting(is_damaged=True)
    async with urls_of(server) as urls, watching(tmp_path, urls=urls, sentinels=HEALING) as watch:
        await watch.says("came back")
        await rounds(watch, tmp_path, 4)
        server.is_damaged = True
        await watch.says("ALERT", times=2)
    assert [(f.shape, f.baseline) for f in watch.verdict.findings] == [("level", 3), ("step", 3)]


async def test_a_baseline_that_a_failure_cut_short_is_completed(tmp_path):
    server = Rotting(healthy_requests=7, then="refuse")
    async with urls_of(server) as urls, watching(tmp_path, urls=urls, sentinels=HEALING) as watch:
        await watch.says("some sentinels failed")
        server.healthy_requests = float("inf")
        await rounds(watch, tmp_path, 1)
    answered = "SELECT prompt_id FROM requests WHERE role = 'sentinel' AND sweep = 0 AND error IS NULL"
    assert stored(tmp_path, answered) == [0, 1, 2, 3] * 3


async def test_other_prompts_or_too_small_a_budget_are_refused(tmp_path):
    async with urls_of(Rotting()) as urls:
        async with watching(tmp_path, urls=urls, sentinels=HEALING) as watch:
            await rounds(watch, tmp_path, 1)
        for change, message in (
            ({"seed": 1}, "not those of the baseline"),
            ({"tokens_per_hour": 9}, "at least"),
        ):
            options = SentinelOptions(workload=WORKLOAD, **change)
            with pytest.raises(UsageError, match=message):
                async with watching(tmp_path, urls=urls, sentinels=options) as watch:
                    await watch.task


async def test_the_budget_holds_against_a_cache_that_never_hits_and_across_restarts(tmp_path):
    server = Rotting(cached_tokens=lambda *_: 0)
    options = SentinelOptions(workload=WORKLOAD, tokens_per_hour=4000)
    async with urls_of(server) as urls:
        for _ in range(2):
            async with watching(tmp_path, urls=urls, sentinels=options) as watch:
                await watch.says("waited for the budget")
    assert 2000 < sum(stored(tmp_path, "SELECT prompt_tokens + output_tokens FROM requests")) <= 4000


def test_rounds_are_spread_over_the_hour():
    budget, now, times = HourlySpending(), 0.0, []
    while now < 86_400:
        budget.add(1000, now)
        times.append(now)
        assert budget.last_hour(now) <= 100_000
        now += max(15, budget.pause_s(1000, 100_000, now))
    assert sum(at > 82_800 for at in times) == pytest.approx(50, abs=1)
    assert len(budget.spent) <= 61


async def test_a_type_whose_prompt_is_refused_holds_up_no_other(tmp_path, monkeypatch):
    async def refuse_the_first_type(request, _):
        is_first = f"sentinel.{b'type-00'.hex()}" in request.headers.get("X-Request-Id", "")
        return web.Response(status=400) if is_first else None

    generated = GeneratedPlan.sentinels
    monkeypatch.setattr(
        GeneratedPlan, "sentinels", lambda *args: [replace(p, users_own=True) for p in generated(*args)]
    )
    workload = tmp_path / "two.yaml"
    workload.write_text(Path(WORKLOAD).read_text().replace("hot: 1", "hot: 2"))
    options = SentinelOptions(workload=str(workload), tokens_per_hour=10**8)
    async with (
        urls_of(Rotting(answer=refuse_the_first_type)) as urls,
        watching(tmp_path, urls=urls, sentinels=options) as watch,
    ):
        await rounds(watch, tmp_path, 2)
    assert stored(tmp_path, "SELECT DISTINCT prompt_type FROM requests WHERE sweep > 0") == ["type-01"]
    assert stored(tmp_path, "SELECT count(*) FROM requests WHERE error IS NOT NULL") == [1]
    assert "a sentinel of type-00 was refused" in watch.said
