from pathlib import Path

import pytest

from alh.errors import UsageError
from alh.workload.spec import default_workload, load_spec

CANARY = (Path(__file__).parents[2] / "workloads/canary.yaml").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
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
        ("clients: 4", "clients: 4\n  rate: 5", "exactly one of"),
        ("pause_s: 0.08", "pause_s: .nan", "arrivals.pause_s"),
        ("count: 60", "count: [60", "line "),
        (CANARY, "", "is empty"),
        (CANARY, "#" * 300_000, "limit of 256 KiB"),
        (CANARY, "a: &a [*a, *a]", "expands to more than"),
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
