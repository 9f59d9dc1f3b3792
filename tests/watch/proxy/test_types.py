"""Which requests make a type, what is recorded of each, and what never is."""

import asyncio
import gzip
from collections import Counter
from types import SimpleNamespace

import msgspec
from aiohttp import web

from alh.model.records import MIXED_TRAFFIC
from alh.plugin.prompt_types import MAX_NAMED_TYPES, MAX_PREFIX_TYPES
from alh.watch.proxy.asked import Asked, Place, fingerprint
from alh.watch.proxy.due_hits import DueHits
from alh.watch.proxy.prompt_types import Prefix, PromptTypes
from alh.watch.sources.options import SentinelOptions
from tests.watch.proxy.proxying import Engine, chat, column, on_disk, post, prose, proxying

LEGAL, SUPPORT = prose("legal", 300), prose("support", 200)
HEALING = SentinelOptions(hot_prefixes=1, heal=True, tokens_per_hour=10**8)


def namer():
    types = PromptTypes(SimpleNamespace(recall=lambda *_: None, remember=lambda *_: None), b"key")

    def name(body, given=None, now=0.0):
        prompt = fingerprint(msgspec.convert(body, Asked), b"key")
        return types.name(given, types.prefix(prompt, now, learns=True), now)

    return name


def test_a_request_belongs_to_the_longest_prefix_that_many_share():
    name = namer()
    kinds = [
        lambda n: chat(LEGAL, f"Question {n}"),
        lambda n: chat(LEGAL, f"{SUPPORT} {prose(n, 100)}"),
        lambda n: chat(LEGAL, f"Question {n}", cache_salt="tenant"),
        lambda n: chat(LEGAL, f"Question {n}", tools=[{"type": "function"}]),
        lambda n: {"prompt": f"{LEGAL} {n}"},
        lambda n: {"prompt": [*range(500), 1000 + n]},
    ]
    names = [{[name(kind(n)) for n in range(12)][at] for at in range(6, 12)} for kind in kinds]
    assert [len(each) for each in names] == [1] * len(kinds)
    assert len(set.union(*names) - {MIXED_TRAFFIC}) == len(kinds)


def test_a_conversation_or_a_repeated_prompt_makes_no_type():
    name, turns = namer(), []
    for turn in range(30):
        turns += [{"role": "user", "content": prose(turn, 50)}]
        assert name({"messages": turns}) == name(chat(LEGAL, "ping")) == MIXED_TRAFFIC
        turns += [{"role": "assistant", "content": "Yes."}]


def test_types_are_bounded_and_an_idle_one_gives_way():
    name = namer()

    def fifth(seed, now=0.0):
        return [name(chat(f"{seed:<300}", str(n)), now=now) for n in range(5)][-1]

    assert len({fifth(seed) for seed in range(MAX_PREFIX_TYPES + 9)}) == MAX_PREFIX_TYPES + 1
    assert len({name({}, f"user-{n}") for n in range(MAX_NAMED_TYPES + 9)}) == MAX_NAMED_TYPES + 1
    assert fifth(-1, now=4000) != MIXED_TRAFFIC


def test_a_hit_is_due_only_where_the_prefix_can_hit():
    def due(hits, prefix_tokens, idle_s=0.0):
        prefix, rule = Prefix(b"", Place(0, 0, 4 * prefix_tokens), idle_s), DueHits()
        return [rule.tokens(prefix, 40_000, 10_000, cached) for cached in (*hits, 0)][-1]

    assert due([992, 1008], 1000) == 1000 - 2 * 16
    assert due([992, 992], 1000) == 992
    assert due([992, 1008], 1000, idle_s=600) == 0
    assert due([1024, 1536], 600) == 0  # blocks of 512, which only longer conversations fill
    assert (due([], 1000), due([], 9000)) == (None, 9000 - 2 * 2048)


async def test_types_outlast_a_restart_and_no_text_is_stored(tmp_path):
    async def refusing(request):
        if "wrong" in (text := await request.text()):
            return web.json_response({"error": {"message": text, "type": "BadRequestError"}}, status=400)
        response = await engine(request)
        if "zipped" in text:
            response.body, response.headers["Content-Encoding"] = gzip.compress(response.body), "gzip"
        return response

    engine, asks = Engine(), {"stream": True, "stream_options": {"include_usage": True}}
    async with proxying(tmp_path / "a", refusing) as watch:
        for n in range(6):
            await post(watch, chat(LEGAL, f"zipped {n}", **asks if n % 2 else {}))
        await post(watch, chat(LEGAL, "wrong"))
        await post(watch, chat("a", "stutter"), headers={"X-Alh-Type": "search"})
        await post(watch, chat("a", "b"), headers={"X-Alh-Type": "zq, who is ill"})
    async with proxying(tmp_path / "a", refusing) as watch:
        await post(watch, chat(LEGAL, "after a restart"))
    async with proxying(tmp_path / "b", refusing) as other:
        for n in range(6):
            await post(other, chat(LEGAL, str(n)))

    *_, legal, named, hashed, again = column(tmp_path / "a", "prompt_type")
    assert (again, named, hashed[:6]) == (legal, "search", "named-")
    assert column(tmp_path / "b", "prompt_type")[-1] not in (legal, MIXED_TRAFFIC)
    figures = watch.verdict.types[legal]
    assert (figures.requests, figures.acceptance_length) == (4, 40 / 13)
    assert figures.cache_hit_rate > 0.95
    assert Counter(column(tmp_path / "a", "error")) == {None: 9, "HTTP 400 (BadRequestError)": 1}
    assert column(tmp_path / "a", "is_degenerate")[-3:] == [1, 0, 0]
    assert b"zq" not in on_disk(tmp_path / "a")
    assert (tmp_path / "a/proxy.key").stat().st_mode & 0o077 == 0


async def test_requests_that_were_not_read_forbid_a_pass(tmp_path):
    async with proxying(tmp_path, Engine()) as watch:
        for n in range(12):
            await post(watch, chat("a", "b", n=1 + n % 2))
    assert watch.verdict.summary.startswith("Over 5% of the requests through the proxy could not be judged")
    assert "6 asked for several answers at once" in watch.verdict.summary


async def test_a_hot_prefix_is_found_damaged_and_healed_with_its_baseline_from_before_a_restart(tmp_path):
    async def until_sentinels(watch, rounds):
        wanted = len({*column(tmp_path, "sweep", "sentinel")}) + rounds
        while len({*column(tmp_path, "sweep", "sentinel")}) < wanted:
            for n in range(3):
                await post(watch, chat(LEGAL if n else SUPPORT, f"private {len(engine.bodies)}"))
            await asyncio.sleep(0.02)  # so that the traffic stays thin

    engine = Engine()
    async with proxying(tmp_path, engine, sentinels=HEALING) as watch:
        await until_sentinels(watch, 3)
    engine.damaged = LEGAL
    async with proxying(tmp_path, engine, sentinels=HEALING) as watch:
        await until_sentinels(watch, 1)
        await watch.says("acceptance length came back")

    [finding] = watch.verdict.findings
    assert (finding.cache_damaged, engine.resets) == (True, 1)
    assert finding.prompt_type == Counter(column(tmp_path, "prompt_type")).most_common(1)[0][0]
    sentinels = [body["messages"] for body in engine.bodies if "Repeat the text" in str(body)]
    assert {messages[0]["content"] for messages in sentinels} == {LEGAL}
    assert "private" not in str(sentinels)
    assert b"zq" not in on_disk(tmp_path)
