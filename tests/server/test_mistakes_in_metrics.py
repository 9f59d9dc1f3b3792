"""Mistakes that other tools have made in public, with `/metrics`. Each has a test."""

import pytest

from alh.analysis.finding_log import FindingLog
from alh.analysis.windows.fleet import Fleet
from alh.model.policy import Policy
from alh.model.records import Scrape
from alh.soak.scrapes import scrape
from tests.fake_server import client_of, serving
from tests.load.wiring import fitted


async def scraped(page):
    records = []
    async with serving(metrics=lambda: page) as server, client_of(server, records) as client:
        await scrape(client, records.append)
    return records


async def test_every_engine_label_is_read():
    page = "".join(f'vllm:prefix_cache_hits_total{{engine="{engine}"}} {5 + engine}\n' for engine in range(3))
    assert [(s.engine, s.cache_hit_tokens) for s in await scraped(page)] == [("0", 5), ("1", 6), ("2", 7)]


async def test_counts_are_pooled_over_pods_and_percentages_are_not_summed():
    rounds, records = [0], []

    def page(hits, queries, usage):
        return lambda: (
            f"vllm:prefix_cache_hits_total {hits * rounds[0]}\n"
            f"vllm:prefix_cache_queries_total {queries * rounds[0]}\n"
            f"vllm:kv_cache_usage_perc {usage}\n"
        )

    async with (
        serving(metrics=page(900, 1000, 0.7)) as busy,
        serving(metrics=page(5, 10, 0.6)) as idle,
        fitted(busy, idle) as (_, client),
    ):
        for rounds[0] in (1, 2):
            await scrape(client, records.append)
    fleet = Fleet(FindingLog(Policy()))
    for record in records:
        list(fleet.add(record, 0.0))
    assert (fleet.totals["cache_hit_tokens"], fleet.totals["cache_queried_tokens"]) == (905, 1010)
    assert {f"http://{record.source}": record.kv_cache_usage for record in records} == {
        busy.url: 0.7,
        idle.url: 0.6,
    }


async def test_a_missing_metric_is_unknown_and_not_0():
    [found] = await scraped("vllm:num_requests_waiting 0\nvllm:num_requests_running NaN\n")
    assert (found.waiting, found.running, found.spec_steps, found.cache_hit_tokens) == (0, None, None, None)


@pytest.mark.parametrize(
    "names",
    [
        ("vllm:prefix_cache_hits_total", "vllm:kv_cache_usage_perc"),
        ("vllm:gpu_prefix_cache_hits_total", "vllm:gpu_cache_usage_perc"),
        ("ray_vllm_gpu_prefix_cache_hits_total", "ray_vllm_kv_cache_usage_perc"),
    ],
)
async def test_old_and_new_metric_names_are_both_read(names):
    [found] = await scraped("{} 5\n{} 0.25\n".format(*names))
    assert (found.cache_hit_tokens, found.kv_cache_usage) == (5, 0.25)


async def test_a_label_with_a_space_does_not_zero_the_counters():
    [found] = await scraped(
        'vllm:spec_decode_num_drafts_total{model_name="my \\"big\\" model} 3"} 1.5e3 17\n'
    )
    assert found.spec_steps == 1500


async def test_metrics_are_read_on_the_workers_and_not_on_the_load_balancer():
    records = []
    async with (
        serving() as balancer,
        serving(metrics=lambda: "vllm:generation_tokens_total 1\n") as one,
        serving(metrics=lambda: "vllm:generation_tokens_total 2\n") as two,
        fitted(balancer, metrics_urls=(f"{one.url}/metrics", two.url)) as (_, client),
    ):
        await scrape(client, records.append)
    assert all(isinstance(record, Scrape) for record in records)
    assert {f"http://{record.source}": record.output_tokens for record in records} == {one.url: 1, two.url: 2}
    assert "/metrics" not in balancer.paths
    assert set(one.paths + two.paths) == {"/metrics"}
