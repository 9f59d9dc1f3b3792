from pathlib import Path

import pytest

from alh.errors import UsageError
from alh.workload.spec import default_workload, load_spec

CANARY = (Path(__file__).parents[2] / "workloads/canary.yaml").read_text()
MERGE_BOMB = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(15))
ALIAS_CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding, line_end):
    path = tmp_path / "my workload.yml"
    path.write_bytes(f"# café\n{CANARY}".replace("\n", line_end).encode(encoding))
    assert load_spec(str(path)) == load_spec("canary")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("clients:", "cleints:", "did you mean `arrivals.clients`"),
        ("api: completions", "hot: 3", "did you mean `types.hot`"),
        ("api: completions", "content: prose", "line 5: `content` is repeated"),
        ("api: completions", "api: Chat", "`api` cannot be 'Chat'; use chat or completions"),
        ("[time_to_first_token,", "[ttft,", "`policy.warn_only` cannot be 'ttft'; use acceptance_length or "),
        ("count: 60", "count: 3", r"`hot` \(5\) is more than `count` \(3\)"),
        ("count: 60", "count: 1000000", "<= 1000, at `types.count`"),
        ("[40, 100]", "[100, 40]", r"`fresh` must be \[shortest, longest\]"),
        ("clients: 4", "clients: 4\n  rate: 5", "at most one of"),
        ("pause_s: 0.08", "pause_s: .nan", "arrivals.pause_s"),
        ("count: 60", "count: [60", "line "),
        ("  count: 60", "\tcount: 60", "line 8: .*not tabs"),
        ("content: canary", "content:\xa0canary", "no-break space"),
        (CANARY, f"```yaml\n{CANARY}```", "Markdown fence"),
        ("content: canary", 'content: "canary', "a quoted scalar that starts on line 4"),
        (CANARY, f"{CANARY}---\n", "expected a single document"),
        (CANARY, "trace: {path: ~draft.jsonl}", "cannot read .*~draft.jsonl"),
        (CANARY, r'trace: {path: "traces\01.jsonl"}', "cannot name a file; .* single quotes"),
        (CANARY, "", "is empty"),
        (CANARY, "#" * 300_000, "limit of 256 KiB"),
        (CANARY, "a: &a [*a, *a]", "expands to more than"),
        (CANARY, MERGE_BOMB, "limit of 100,000 values"),
        (CANARY, f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 50}]", "limit of 4,194,304 characters"),
        (CANARY, "a: " + "[" * 33 + "]" * 33, "limit of 32 levels"),
        (CANARY, "a: " + "[" * 200_000, "nest"),
        (CANARY, ALIAS_CHAIN, "limit of 32 levels"),
        ("count: 60", "count: 2026-13-01", "line 8: this is no valid timestamp"),
        ("count: 60", "count: !!bool maybe", "line 8: this is no valid bool"),
        ("[40, 100]", "{distribution: normal, mean: 5, std_dev: 1}", "did you mean `tokens.fresh.stddev`"),
        ("[40, 100]", "{distribution: gauss, mean: 5, max: 9}", "use .*lognormal"),
        ("[40, 100]", "{distribution: normal, mean: 5, max: 9}", "need a `stddev`"),
        ("[40, 100]", "{distribution: exponential, mean: 50, max: 9}", "must lie from"),
        ("[40, 100]", "-1", "`fresh` must stay from 0"),
        ("output: 40", "output: [0, 5]", "`output` must stay from 1"),
        ("clients: 4", "stages: [{duration: 5, rate: 1}]", "did you mean `arrivals.stages.duration_s`"),
        ("clients: 4", "clients: 4\n  pattern: bursty", "`pattern` goes with `rate`"),
        ("hot_share: 0.5", "hot-share: 0.5", "did you mean `types.hot_share`"),
        ("hot_share: 0.5", "weights: [1, 2]", "2 `weights` for 60 types"),
        ("hot_share: 0.5", "hot_share: 0.5\n  zipf: 1", "at most one of `hot_share`"),
        ("api: completions", "temprature: 1", "did you mean `sampling.temperature`"),
        ("api: completions", "types.hot: 1", "on its own line"),
        ("api: completions", "warmup: off", "`warmup` takes keys, such as warmup.sends_per_type"),
        ("api: completions", "conversations: {turns: 0}", "`turns` must stay from 1"),
        ("api: completions", "extra_body: {user: me}", "use one of extra_body.all, extra_body.traffic"),
        ("api: completions", "extra_body: {traffic: {stream: false}}", "alh sets `stream` itself"),
        ("api: completions", "extra_body: {all: {temperature: 1}}", "goes under `sampling`"),
        ("api: completions", "extra_body: {all: {stop: x}}", "put it under `extra_body.traffic`"),
        ("api: completions", "extra_body: {all: {a: {null: 1}}}", "cannot be sent as JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    path = tmp_path / "workload.yaml"
    path.write_text(CANARY.replace(old, new))
    with pytest.raises(UsageError, match=message):
        load_spec(str(path))


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(UsageError, match=r"canary.*skewed-30k"):
        load_spec("canry")


@pytest.mark.parametrize(
    ("model", "workload"),
    [("canary-window", "canary"), ("weights/canary/target/", "canary"), ("llama-3-70b-canary", "skewed-30k")],
)
def test_only_the_shipped_pairs_get_the_canary_workload(model, workload):
    assert default_workload(model) == workload
