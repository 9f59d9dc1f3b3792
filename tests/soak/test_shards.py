"""Shards send one plan between them, and merge into one verdict."""

import asyncio
import json
from collections import Counter

import msgspec
import pytest

from alh.errors import UsageError
from alh.model.records import Event, EventKind, Pulse, RequestRecord, Scrape, Shard
from alh.model.verdict import Signal
from alh.run.shards import Shards
from alh.soak.options import SoakOptions, parse_shard
from alh.soak.run import soak
from alh.store.run import RunWriter, StoredRun
from alh.workload.spec import load_spec
from tests.fake_server import serving
from tests.soak.soaking import analyzed, options_for
from tests.store.sample_runs import START, run_info


async def sent_by(folders, **changes):
    """The bodies that these shards sent to one server, by role."""
    bodies = {}

    async def answer(request, body):
        role = request.headers.get("X-Request-Id", "alh.survey").split(".")[1]
        bodies.setdefault(role, Counter())[json.dumps(body)] += 1

    async with serving(answer=answer) as server, asyncio.TaskGroup() as tasks:
        for index, folder in enumerate(folders):
            options = options_for(
                server, folder, shard=Shard(index, len(folders)), wait_for=folders[0], **changes
            )
            tasks.create_task(asyncio.to_thread(soak, options))
    return bodies


@pytest.mark.usefixtures("no_reports")
async def test_four_shards_merged_send_the_same_requests_as_one_unsharded_run(tmp_path):
    folders = [tmp_path / f"shard-{index}" for index in range(4)]
    alone, together = await sent_by([tmp_path / "whole"]), await sent_by(folders)
    for role in ("traffic", "warmup", "sentinel"):
        assert together[role] == alone[role]
    whole, merged = analyzed(tmp_path / "whole"), analyzed(*reversed(folders))
    assert merged.requests.ok == alone["traffic"].total() > 20
    assert (merged.verdict, merged.requests) == ("pass", whole.requests)
    for name, summary in whole.types.items():  # two runs differ only in their times
        assert msgspec.structs.replace(merged.types[name], performance=summary.performance) == summary
    assert merged.performance.chunk_gap_s.count == whole.performance.chunk_gap_s.count


@pytest.mark.usefixtures("no_reports")
@pytest.mark.parametrize("clients", [None, 2], ids=["at its own times", "in a closed loop"])
async def test_shards_of_a_trace_send_all_of_it_once(tmp_path, clients):
    rows = [
        {"timestamp": 10 * n, "input_length": 700, "output_length": 4, "hash_ids": [n % 2, 2 + n]}
        for n in range(30)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "once.yaml").write_text("trace: {path: trace.jsonl, loop: false}")
    folders = [tmp_path / "0", tmp_path / "1"]
    sent = await sent_by(
        folders, workload=str(tmp_path / "once.yaml"), rate=None, clients=clients, duration_s=30
    )
    verdict = analyzed(*folders)
    assert len(sent["traffic"]) == sent["traffic"].total() == verdict.requests.ok == 30
    assert any("ran out of requests" in note for note in verdict.notes)


def shard(
    folder,
    index,
    *,
    start_s=0,
    silent_from_s=None,
    ending=EventKind.FINISHED,
    length_s=100,
    scrapes=True,
    **info,
):
    """One of two shards, of a server that makes 100 tokens a second."""
    start = START + start_s + index / 10
    records = [Event(observed_at=start, kind=EventKind.TRAFFIC_STARTED)]
    for second in range(1, length_s):
        at, silent_s = start + second, max(0, second - (silent_from_s or second))
        records += [RequestRecord(timestamp=at, latency_s=0.01)] * 4
        records.append(Pulse(observed_at=at, in_flight=3, silent_s=silent_s))
        if second % 5 == 0 and scrapes:
            records.append(Scrape(observed_at=at, output_tokens=100 * (at - START)))
    if ending is EventKind.FINISHED:
        records.append(Event(observed_at=start + length_s, kind=EventKind.TRAFFIC_ENDED))
    if ending:
        records.append(Event(observed_at=start + length_s, kind=ending))
    with RunWriter(folder, run_info(**{"shard": Shard(index, 2), "duration_s": 100} | info)) as writer:
        writer.append(records)
    return folder


def test_what_every_shard_saw_counts_once(tmp_path):
    runs = [StoredRun(shard(tmp_path / "0", 0, length_s=50)), StoredRun(shard(tmp_path / "1", 1, start_s=8))]
    batches = list(Shards(runs).batches())
    scraped_s = [round(scrape.observed_at - START) for batch in batches for scrape in batch.scrapes]
    assert scraped_s == [*range(5, 50, 5), *range(63, 108, 5)], "the second takes over when the first stops"
    assert Counter(pulse.in_flight for batch in batches for pulse in batch.pulses).keys() == {3, 6}
    events = [(round(event.observed_at - START), event.kind) for batch in batches for event in batch.events]
    assert events == [(0, EventKind.TRAFFIC_STARTED), (108, EventKind.TRAFFIC_ENDED)]


def test_one_shards_stall_is_not_hidden_by_anothers_pulses(tmp_path):
    both = {"workload": {"policy": {"resolve_alerts": True}}, "scrapes": False}
    folders = (
        shard(tmp_path / "0", 0, **both),
        shard(tmp_path / "1", 1, silent_from_s=10, **both),
    )
    assert [(f.signal, f.resolved_at_s) for f in analyzed(*folders).findings] == [(Signal.STALL, None)]


@pytest.mark.parametrize(
    ("second", "outcome", "words"),
    [
        ({}, "pass", "Merged 2 of 2 shards"),
        ({"start_s": 8}, "pass", "Shard 1/2 began 8s after shard 0/2"),
        ({"start_s": 200}, "inconclusive", "did not get the planned load"),
        ({"ending": None, "length_s": 50}, "inconclusive", "Shard 1/2 in"),
        ({"ending": EventKind.INTERRUPTED, "length_s": 50}, "inconclusive", "Shard 1/2 in"),
        (None, "inconclusive", "Shards are missing: 1/2"),
    ],
    ids=["whole", "staggered", "one after the other", "killed", "interrupted", "missing"],
)
def test_a_shard_that_is_lacking_is_named_and_never_passes(tmp_path, second, outcome, words):
    folders = [shard(tmp_path / "0", 0), *([] if second is None else [shard(tmp_path / "1", 1, **second)])]
    verdict = analyzed(*folders)
    assert verdict.verdict == outcome
    assert words in " ".join([verdict.summary, *verdict.notes])


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"shard": Shard(0, 2)}, "are both shard 0/2"),
        ({"shard": Shard(1, 3)}, "one is shard 1/3 and the other 0/2"),
        ({"shard": Shard()}, "is no shard"),
        ({"seed": 99}, "the seed is 99"),
        ({"prompts_digest": "other"}, "the prompts differ"),
    ],
)
def test_a_repeated_or_foreign_shard_is_refused(tmp_path, info, message):
    with pytest.raises(UsageError, match=message):
        analyzed(shard(tmp_path / "0", 0), shard(tmp_path / "1", 1, **info))


def test_a_setting_that_an_earlier_release_lacked_counts_as_its_default(tmp_path):
    old, new, changed = (load_spec("canary").storable() for _ in range(3))
    del old["policy"]["minimum_effect"]["kv_cache_usage"]
    changed["policy"]["minimum_effect"]["kv_cache_usage"] = 0.5
    first = shard(tmp_path / "0", 0, workload=old)
    assert "Merged 2 of 2 shards." in analyzed(first, shard(tmp_path / "1", 1, workload=new)).notes
    with pytest.raises(UsageError, match="differs in `policy`"):
        analyzed(first, shard(tmp_path / "2", 1, workload=changed))


@pytest.mark.parametrize("text", ["4/4", "1/0", "-1/4", "1", "a/b", "0/257", ""])
def test_shards_count_from_zero(text):
    assert parse_shard("0/4") == Shard(0, 4)
    with pytest.raises(UsageError, match="four shards are 0/4 to 3/4"):
        parse_shard(text)


def test_shards_do_not_each_launch_an_engine(tmp_path):
    with pytest.raises(UsageError, match="--shard needs --url"):
        soak(SoakOptions(duration_s=1, shard=Shard(0, 2), out=tmp_path))
