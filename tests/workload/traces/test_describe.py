import json
import subprocess
import sys

import pytest

from alh.cli.workload import workload
from alh.errors import UsageError
from alh.workload.describe import Extent, describe
from alh.workload.spec import load_spec
from tests.workload.traces.samples import chat, described, jsonl, outline, public


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mooncake_conversation.jsonl", (3894, 3894, 1265.999, 52_088_779, 1_355_724, 0.327263, 1)),
        ("mooncake_synthetic.jsonl", (2000, 2000, 532.806, 24_732_716, 382_951, 0.336279, 1)),
        ("azure2023_conv.csv", (10_000, 10_000, 1787.309, 12_424_297, 2_184_052, None, 1)),
        ("spec_bench_question.jsonl", (240, 320, None, None, None, None, 10)),
        ("openai_batch_aibrix.jsonl", (10, 10, None, None, None, None, 1)),
    ],
)
def test_public_traces_have_their_published_totals(name, expected):
    found = described(public(name))
    seconds = found.duration_s and round(found.duration_s, 3)
    hit_rate = found.ideal_hit_rate and round(found.ideal_hit_rate, 6)
    tokens = found.input_tokens, found.output_tokens
    assert (found.rows, found.requests, seconds, *tokens, hit_rate, len(found.types)) == expected


def test_json_has_null_for_what_is_unknown_and_the_table_keeps_a_label_as_text(tmp_path, capsys):
    path = str(jsonl(tmp_path, [chat("Hello", category="[/bold]\x1b")]))
    workload(path, as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert (found["requests"], found["types"]) == (1, {"[/bold]": {"requests": 1}})
    assert found["input_tokens"] is found["output_tokens"] is found["ideal_hit_rate"] is None
    workload(path)
    assert "[/bold]" in capsys.readouterr().out


def test_an_endless_workload_is_described_over_a_count_or_a_time(tmp_path):
    (path := tmp_path / "load.yaml").write_text(
        "types: {count: 1}\ntokens: {shared: 1000, fresh: [1000, 1000], output: 7}\n"
        "arrivals: {rate: 2, pattern: steady}"
    )
    found = describe(load_spec(str(path)), Extent(duration_s=5))
    assert found == describe(load_spec(str(path)), Extent(requests=10))
    assert (found.requests, found.output_tokens) == (10, 70)
    assert found.input_tokens == pytest.approx(20_000, rel=0.03)
    assert found.ideal_hit_rate == pytest.approx(0.45, abs=0.02)  # the first request misses
    with pytest.raises(UsageError, match="use --requests"):
        describe(load_spec("canary"), Extent(duration_s=5))


def test_a_workload_file_finds_its_trace_and_speeds_it_up(tmp_path):
    jsonl(tmp_path, [outline(0, [1], 64), outline(8000, [1], 64)])
    (path := tmp_path / "load.yaml").write_text("trace: {path: trace.txt, speed: 4}")
    assert described(path).duration_s == 2


def test_a_soak_without_a_trace_does_not_pay_for_pyarrow_or_torch(tmp_path):
    (path := tmp_path / "load.yaml").write_text("tokens: {shared: 99}")
    script = (
        "import sys, alh.cli, alh.soak.run; from alh.workload.spec import load_spec; "
        "load_spec('skewed-30k'); load_spec(sys.argv[1]); print({'pyarrow', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "set()\n"
