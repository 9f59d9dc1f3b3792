"""Differences between made-up runs, the runs that are refused, and the turns of live servers."""

import asyncio
import json
from itertools import groupby

import numpy as np
import pytest
from aiohttp import web
from msgspec.structs import replace

from alh import api
from alh.errors import UsageError
from alh.experiments.compare.arms import arms_of
from alh.experiments.compare.differences import differences
from alh.launch.target import Target
from alh.model.batch import Requests
from alh.model.policy import Policy
from alh.model.records import RunInfo
from alh.store.run import RunWriter
from tests.analysis.test_detector import requests
from tests.experiments.scripted import workload_in
from tests.fake_server import serving

COUNT = 360
INFO = RunInfo(
    alh_version="0", started_at=0, duration_s=36, seed=0, workload_name="w", workload={"arrivals": {"rate": 10}},
    prompts_digest="p", workload_digest="w", url="", model="m",
)  # fmt: skip


def answers(seed, slower=lambda i: 1.0, noise=0.05, **fields):
    """Prompts differ far more than runs do, and the machine's speed wanders."""
    rng, sizes = np.random.default_rng(seed), np.random.default_rng(0).lognormal(0, 1, COUNT)
    times = sizes * np.exp(rng.normal(0, noise, COUNT) + rng.normal(0, noise / 2, 12).repeat(COUNT // 12))
    usual = {
        "prompt_id": lambda i: i,
        "prompt_type": lambda i: "abcd"[i % 4],
        "ttft_s": lambda i: 0.1 * times[i] * slower(i),
        "latency_s": lambda i: times[i] * slower(i),
    }
    return requests(COUNT, **usual | fields)


def judgements(a, b):
    found = differences(Requests.from_records(a), Requests.from_records(b), Policy(), 12, 0.01)
    return {(each.figure, each.prompt_type): each.judgement for each in found}


def stored(folder, records, **changes):
    with RunWriter(folder, replace(INFO, **changes)) as store:
        store.append(records)
    return folder


def test_twenty_pairs_of_one_build_are_the_same_and_a_fifth_slower_is_worse():
    for seed in range(1, 41, 2):
        assert set(judgements(answers(seed), answers(seed + 1)).values()) == {"same"}
        assert judgements(answers(seed), answers(seed + 1, lambda _: 1.2))["latency", None] == "worse"


def test_one_type_that_is_worse_is_named():
    found = judgements(answers(1), answers(2, accepted_tokens=lambda i: 24 if i % 4 == 1 else 26))
    assert [key for key, judgement in found.items() if judgement == "worse"] == [("acceptance_length", "b")]


def test_stored_runs_give_each_difference_with_its_interval(tmp_path):
    runs = [
        stored(tmp_path / name, answers(ord(name), lambda _, by=by: by))
        for name, by in zip("abc", (1, 0.7, 1.2), strict=True)
    ]
    result = api.compare(*runs)
    assert result.verdict == "regression" and {finding.source for finding in result.findings} == {
        str(runs[2])
    }
    for arm, change in zip(result.arms[1:], (-0.3, 0.2), strict=True):
        low, high = arm.overall("latency").interval
        assert low < change < high < low + 0.08
    assert f"`{runs[1]}` pays at 10 requests/s" in result.summary


@pytest.mark.parametrize(
    ("later", "outcome", "words"),
    [
        (answers(2), "pass", "No arm is worse"),
        (answers(2, noise=1), "inconclusive", "too noisy"),
        (answers(2)[:10], "inconclusive", "20 of the same prompts"),
        (answers(2, error="HTTP 500"), "regression", "error rate"),
    ],
)
def test_only_what_rules_out_a_loss_passes(tmp_path, later, outcome, words):
    result = api.compare(stored(tmp_path / "a", answers(1)), stored(tmp_path / "b", later))
    assert result.verdict == outcome and words in result.summary


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "other"}, "different models"),
        ({"workload_digest": "x"}, "workloads differ"),
        ({"seed": 1, "prompts_digest": "x"}, "seeds are 1 and 0"),
        ({"workload": {"arrivals": {"clients": 2}}}, "loads differ .2 clients and 10 requests/s"),
        ({"workload": {"watch": "--log"}}, "a watch"),
    ],
)
def test_runs_that_cannot_be_compared_say_why(tmp_path, changes, words):
    with pytest.raises(UsageError, match=words):
        api.compare(stored(tmp_path / "a", []), stored(tmp_path / "b", [], **changes))


async def test_live_servers_take_turns_on_the_same_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr("alh.report.html.render_page", lambda _: "")
    monkeypatch.setattr("alh.experiments.compare.live._MOST_LOOKS", 1)
    sent = []

    def logging(name):
        async def answer(request, body):
            if ".traffic." in request.headers.get("X-Request-Id", ""):
                sent.append((name, body["prompt"]))
                if name == "b" and len(sent) % 2:
                    return web.Response(status=500)
            return None

        return answer

    async with serving(answer=logging("a")) as a, serving(answer=logging("b")) as b:
        arguments = {"out": tmp_path / "out", "workload": workload_in(tmp_path), "duration_s": 0.001}
        result = await asyncio.to_thread(
            api.compare, url=[a.url, b.url], clients=[2], progress=False, **arguments
        )
    assert sorted(p for name, p in sent if name == "a") == sorted(p for name, p in sent if name == "b")
    assert len(list(groupby(name for name, _ in sent))) > 12
    assert result.verdict == "regression" and "errors" in {finding.signal for finding in result.findings}
    assert len(json.loads((tmp_path / "out/compare.json").read_text())["arms"]) == 2


def test_draft_lengths_keep_the_users_drafter_and_start_with_none():
    target = Target(engine="vllm", model="m", engine_args=('--speculative-config={"method": "ngram"}',))
    arms = arms_of(target, None, [5, 2])
    assert list(arms) == ["speculation off", "drafting 2", "drafting 5"]
    assert arms["speculation off"].engine_args[-2:] == ("--speculative-config", "None")
    assert json.loads(arms["drafting 5"].engine_args[-1]) == {"method": "ngram", "num_speculative_tokens": 5}
    with pytest.raises(UsageError, match="needs the drafter"):
        arms_of(Target(engine="vllm", model="m"), None, [2])
