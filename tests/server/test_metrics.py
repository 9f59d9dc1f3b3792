from pathlib import Path

from alh.server.metrics import parse_metrics


def test_reads_real_vllm():
    reading = parse_metrics((Path(__file__).parent / "captures/0.22.1-metrics.txt").read_text(), 1.0)
    [scrape] = reading.scrapes
    assert (scrape.spec_steps, scrape.accepted_tokens) == (60942, 137490)
    assert (scrape.cache_queried_tokens, scrape.cache_hit_tokens) == (4243673, 3538048)
    assert (scrape.finished_requests, scrape.engine_started_at) == (4883, 1798173998.82)
    assert (reading.draft_tokens, reading.cache_config["block_size"]) == (5, "32")


def test_an_old_and_a_new_name_are_not_added_together():
    text = "vllm:prefix_cache_hits_total 5\nvllm:gpu_prefix_cache_hits_total 5\n"
    assert parse_metrics(text, 1.0).scrapes[0].cache_hit_tokens == 5


def test_another_programs_page_is_a_failed_scrape():
    assert (
        parse_metrics("<html>hello</html>", 1.0).scrapes[0].error
        == "it has no metrics of an engine that alh knows"
    )


def test_sglang_is_read_from_its_counters_and_not_from_its_gauges():
    text = (
        'sglang:spec_accept_length{model_name="m"} 9.9\n'
        'sglang:cache_hit_rate{model_name="m"} 0.01\n'
        'sglang:spec_verify_calls_total{model_name="m"} 100\n'
        'sglang:generation_tokens_total{model_name="m"} 320\n'
        'sglang:prompt_tokens_total{model_name="m"} 1000\n'
        'sglang:cached_tokens_total{cache_source="device",model_name="m"} 600\n'
        'sglang:cached_tokens_total{cache_source="host",model_name="m"} 200\n'
        'sglang:num_running_reqs{model_name="m",tp_rank="0"} 3\n'
    )
    [scrape] = parse_metrics(text, 1.0).scrapes
    assert 1 + scrape.accepted_tokens / scrape.spec_steps == 3.2
    assert (scrape.cache_hit_tokens, scrape.cache_queried_tokens, scrape.running) == (800, 1000, 3)


def test_tensorrt_llm_has_a_step_for_each_draft_at_the_first_position():
    text = (
        'trtllm_spec_decode_drafted_tokens_total{token_position="0"} 100\n'
        'trtllm_spec_decode_drafted_tokens_total{token_position="1"} 90\n'
        'trtllm_spec_decode_accepted_tokens_total{token_position="0"} 80\n'
        'trtllm_spec_decode_accepted_tokens_total{token_position="1"} 50\n'
        "trtllm_spec_decode_num_accepted_tokens_total 7777\n"
    )
    [scrape] = parse_metrics(text, 1.0).scrapes
    assert (scrape.spec_steps, scrape.draft_tokens, scrape.accepted_tokens) == (100, 190, 130)
    assert scrape.cache_hit_tokens is None


def test_llama_cpp_leaves_cached_tokens_out_of_its_prompt_counter():
    text = (
        "llamacpp:prompt_tokens_total 100\r\n"
        "llamacpp:prompt_tokens_cached_total 300\r\n"
        "llamacpp:spec_decode_num_drafts_total 10\r\n"
        "llamacpp:spec_decode_num_accepted_tokens_total 25\r\n"
        'llamacpp:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 9\r\n'
    )
    [scrape] = parse_metrics(text, 1.0).scrapes
    assert (scrape.cache_hit_tokens, scrape.cache_queried_tokens) == (300, 400)
    assert (scrape.spec_steps, scrape.accepted_tokens) == (10, 25)


def test_reads_the_whole_page_of_a_newer_vllm():
    [scrape] = parse_metrics((Path(__file__).parent / "captures/0.32.0-metrics.txt").read_text(), 1.0).scrapes
    assert (scrape.spec_steps, scrape.accepted_tokens, scrape.tpot_count) == (101, 32, 30)
    unknown = [name for name in scrape.__struct_fields__ if getattr(scrape, name) is None]
    assert unknown == ["error", "pod_memory_bytes"]
    assert (scrape.http_responses, scrape.http_server_errors) == (35, 0)
    assert (scrape.failed_requests, scrape.external_hit_tokens) == (0, 0)


def test_failures_are_counted_on_inference_routes_and_once_for_a_replica():
    text = (
        'vllm:request_success_total{engine="0",finished_reason="stop"} 50\n'
        'vllm:request_success_total{engine="1",finished_reason="stop"} 40\n'
        'vllm:request_success_total{engine="1",finished_reason="error"} 3\n'
        'http_requests_total{handler="/v1/chat/completions",status="2xx"} 90\n'
        'http_requests_total{handler="/v1/chat/completions",status="5xx"} 3\n'
        'http_requests_total{handler="/v1/responses",status="500"} 2\n'
        'http_requests_total{handler="/v1/completions",status="4xx"} 7\n'
        'http_requests_total{handler="/v1/completions/render",status="2xx"} 1000\n'
        'http_requests_total{handler="/health",status="5xx"} 1000\n'
    )
    seen = [
        (s.failed_requests, s.http_responses, s.http_server_errors) for s in parse_metrics(text, 1).scrapes
    ]
    assert seen == [(0, 102, 5), (3, None, None)]


def test_no_drafts_is_a_count_only_where_it_shows_that_the_server_should_speculate():
    text = "{0}:spec_decode_num_drafts_total 0\n{0}:spec_decode_num_accepted_tokens_total 0\n"
    [vllm], [llama] = (parse_metrics(text.format(name), 1.0).scrapes for name in ("vllm", "llamacpp"))
    assert (vllm.spec_steps, llama.spec_steps, llama.accepted_tokens) == (0, None, None)


def test_sglang_has_no_hits_until_it_exports_their_counter():
    assert parse_metrics("sglang:prompt_tokens_total 900\n", 1.0).scrapes[0].cache_hit_tokens == 0


def test_a_sum_with_a_nan_in_it_is_unknown_and_not_smaller():
    text = (
        'vllm:request_success_total{finished_reason="stop"} NaN\n'
        'vllm:request_success_total{finished_reason="length"} 5\n'
        "process_resident_memory_bytes +Inf\n"
    )
    [scrape] = parse_metrics(text, 1.0).scrapes
    assert (scrape.finished_requests, scrape.memory_bytes) == (None, None)


def test_shares_are_not_added_up():
    text = 'sglang:token_usage{dp_rank="0"} 0.7\nsglang:token_usage{dp_rank="1"} 0.6\n'
    assert parse_metrics(text, 1.0).scrapes[0].kv_cache_usage == 0.7


def test_a_long_answer_cannot_pass_for_a_stall_where_tokens_are_counted_at_its_end():
    sglang = "sglang:generation_tokens_total 0\nsglang:inter_token_latency_seconds_count 900\n"
    assert parse_metrics(sglang, 1.0).scrapes[0].output_tokens == 900
    tensorrt = "trtllm_generation_tokens_total 0\ntrtllm_num_requests_running 1\n"
    assert parse_metrics(tensorrt, 1.0).scrapes[0].running is None
