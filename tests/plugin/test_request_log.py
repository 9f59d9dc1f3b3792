"""The log on a decode node. tests/plugin/test_in_releases.py runs the rest inside real engine cores."""

from types import SimpleNamespace as Fake

import pytest

from alh.plugin.request_log import RequestLog


@pytest.mark.parametrize(
    ("transfer", "cached"),
    [
        (None, 63),
        ({"do_remote_prefill": False, "do_remote_decode": True}, 63),
        ({"do_remote_prefill": False, "do_remote_decode": False}, None),
        ({"do_remote_prefill": False, "remote_prefill_cached_tokens": 16}, 16),
    ],
    ids=["alone", "prefill", "decode", "decode, told by the prefill node"],
)
def test_transferred_tokens_are_no_hits(transfer, cached):
    request = Fake(
        request_id="a", kv_transfer_params=transfer, block_hashes=[], prompt_token_ids=None, arrival_time=0.0,
        num_prompt_tokens=64, num_computed_tokens=64, num_tokens=65, num_output_tokens=1,
        status=Fake(name="FINISHED_STOPPED"), is_finished=lambda: False,
    )  # fmt: skip
    scheduler = Fake(
        requests={"a": request},
        vllm_config=Fake(speculative_config=None),
        kv_cache_manager=Fake(block_pool=Fake()),
        cache_config=Fake(block_size=16),
    )
    rows = []
    log = RequestLog(scheduler, Fake(write=rows.append), 0.0)
    step = Fake(
        scheduled_spec_decode_tokens={}, scheduled_new_reqs=[Fake(req_id="a", num_computed_tokens=63)]
    )
    log.count_step(step, Fake(req_ids=["a"], sampled_token_ids=[[1]]))
    log.finish(request)
    assert [row["cached_tokens"] for row in rows] == [cached]
