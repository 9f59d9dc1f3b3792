import pytest

from alh.errors import UsageError
from alh.experiments.ablate.arms import read_arms
from alh.launch.command import file_command
from alh.launch.target import Target
from alh.workload.spec import load_spec

WORDS = ("0100", "007", "08", "1:30", "1e3", "3.10", "0x10", "1_000", "no", "on", "true", "2026-01-02")


def spec_of(tmp_path, text):
    (tmp_path / "workload.yaml").write_text(text)
    return load_spec(str(tmp_path / "workload.yaml"))


@pytest.mark.parametrize(
    ("text", "number"),
    [("0100", 100), ("08", 8), ("1e3", 1000), ("1.5e3", 1500), ("1_000", 1000), ("0x10", 16)],
)
def test_a_number_is_decimal(tmp_path, text, number):
    spec = spec_of(
        tmp_path,
        f"tokens: {{hot_type: [1, {text}], output: {text}}}\narrivals: {{rate: {text}}}\n"
        f"extra_body: {{all: {{priority: {text}}}}}",
    )
    assert spec.tokens.output == spec.tokens.hot_type[1] == number
    assert spec.arrivals.rate == spec.extra_body.all["priority"] == number


def test_a_colon_makes_no_number(tmp_path):
    with pytest.raises(UsageError, match=r"tokens\.output"):
        spec_of(tmp_path, "tokens:\n  hot_type: 100\n  output: 1:30")


def test_no_is_false_where_a_flag_is_wanted(tmp_path):
    spec = spec_of(tmp_path, "tokens: {hot_type: 9}\nextra_body: {all: {kwargs: {think: no, on: 1}}}")
    assert spec.extra_body.all == {"kwargs": {"think": False, "on": 1}}


def test_arguments_variables_and_names_stay_as_written(tmp_path):
    file, words = tmp_path / "file.yaml", "".join(f"\n  - {word}" for word in WORDS)
    variables = "".join(f"\n  {word}: {word}" for word in WORDS)
    file.write_text(f"url: http://127.0.0.1:1\ncommand:{words}\nenvironment:{variables}")
    command = file_command(file, Target(engine=str(file)))
    assert command.argv == tuple(command.environment[word] for word in WORDS) == WORDS
    file.write_text("arms:\n- {name: off, engine_args: [&n 0100]}\n- {name: *n}")
    assert [(arm.name, arm.engine_args) for arm in read_arms(file)] == [("off", ("0100",)), ("0100", ())]
