from pathlib import Path

from alh.load.metrics import parse_metrics


def test_reads_real_vllm():
    reading = parse_metrics((Path(__file__).parent / "captures/0.22.1-metrics.txt").read_text(), 1.0)
    [scrape] = reading.scrapes
    assert (scrape.spec_steps, scrape.accepted_tokens) == (60942, 137490)
    assert (scrape.cache_queried_tokens, scrape.cache_hit_tokens) == (4243673, 3538048)
    assert (scrape.finished_requests, scrape.engine_started_at) == (4883, 1798173998.82)
    assert (reading.draft_tokens, reading.cache_config["block_size"]) == (5, "32")


def test_engines_stay_apart_and_a_missing_metric_stays_unknown():
    text = (
        'ray_vllm_gpu_prefix_cache_hits_total{model_name="a b",engine="0"} 5\n'
        'ray_vllm_gpu_prefix_cache_hits_total{model_name="a b",engine="1"} 7\n'
        'ray_vllm_num_requests_running{engine="1"} NaN\n'
    )
    scrapes = parse_metrics(text, 1.0).scrapes
    assert [(s.engine, s.cache_hit_tokens, s.spec_steps, s.running) for s in scrapes] == [
        ("0", 5, None, None),
        ("1", 7, None, None),
    ]


def test_an_old_and_a_new_name_are_not_added_together():
    text = "vllm:prefix_cache_hits_total 5\nvllm:gpu_prefix_cache_hits_total 5\n"
    assert parse_metrics(text, 1.0).scrapes[0].cache_hit_tokens == 5


def test_another_programs_page_is_a_failed_scrape():
    assert parse_metrics("<html>hello</html>", 1.0).scrapes[0].error == "it has none of vLLM's metrics"
