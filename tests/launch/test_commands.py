import json
from pathlib import Path

import pytest

from alh.errors import UsageError
from alh.launch.command import EngineCommand, file_command
from alh.launch.target import Target
from alh.launch.vllm import vllm_command
from alh.workload.spec import load_spec

EXACT_COUNTS = "--per-request-spec-decode-metrics"


def vllm_with(tmp_path, help_text, **target):
    program = tmp_path / "bin" / "vllm"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\necho {help_text}")
    program.chmod(0o755)
    return vllm_command(Target(vllm=tmp_path, **target), load_spec("canary").engine)


def test_the_canary_gets_the_workloads_settings_and_stays_on_loopback(tmp_path):
    command = vllm_with(tmp_path, EXACT_COUNTS, engine_args=("--max-num-seqs", "1"))
    value = dict(zip(command.argv[-2::-1], command.argv[::-1], strict=False))
    assert json.loads(value["--speculative-config"])["num_speculative_tokens"] == 5
    assert (value["--host"], value["--max-num-seqs"], value[EXACT_COUNTS]) == ("127.0.0.1", "4", "summary")
    assert command.argv[-2:] == ("--max-num-seqs", "1")
    assert command.environment["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ((), []),
        (("--enable-lora",), ["canary-equals", "canary-dash"]),
        (("--enable_lora", "--lora-modules=a=b"), []),
    ],
)
def test_lora_brings_the_canarys_adapters_unless_others_are_named(tmp_path, arguments, names):
    argv = vllm_with(tmp_path, "", engine_args=arguments).argv
    modules = dict(word.split("=", 1) for word in argv if word.startswith("canary-"))
    assert list(modules) == names
    assert all(Path(folder, "adapter_config.json").is_file() for folder in modules.values())


@pytest.mark.parametrize(("version", "is_eager"), [("0.32.0+cpu", True), ("0.36.0", False)])
def test_only_a_build_for_cpu_goes_without_graphs(tmp_path, monkeypatch, version, is_eager):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    command = vllm_with(tmp_path, version)
    assert ("--enforce-eager" in command.argv) == ("TORCHDYNAMO_DISABLE" in command.environment) == is_eager


@pytest.mark.parametrize(("help_text", "model"), [("--older-flags", None), (EXACT_COUNTS, "org/plain-model")])
def test_exact_counts_are_not_asked_of_a_vllm_that_would_refuse_to_start(tmp_path, help_text, model):
    assert EXACT_COUNTS not in vllm_with(tmp_path, help_text, model=model).argv


@pytest.mark.parametrize(
    ("flag", "speculates"),
    [
        ("--specialize-active-lora", False),
        ("--spec-method=ngram", True),
        ("--speculative_config", True),
        ("-sc", True),
    ],
)
def test_only_a_flag_of_speculation_brings_exact_counts(tmp_path, flag, speculates):
    command = vllm_with(tmp_path, EXACT_COUNTS, model="org/plain-model", engine_args=(flag,))
    assert (EXACT_COUNTS in command.argv) is speculates


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing", "does not exist; name the `vllm` program"),
        (".", "is neither a program nor a virtual environment; name"),
        ("bare", "no bin/vllm; install vLLM in it"),
        ("locked", "cannot be run; check its permissions"),
    ],
)
def test_a_path_that_leads_to_no_vllm_is_explained(tmp_path, given, message):
    for file in (tmp_path / "bare/pyvenv.cfg", tmp_path / "locked/bin/vllm"):
        file.parent.mkdir(parents=True)
        file.touch()
    with pytest.raises(UsageError, match=message):
        vllm_command(Target(vllm=tmp_path / given), load_spec("canary").engine)


def test_an_engine_file_gets_its_port_and_keeps_its_words_whole(tmp_path):
    path = tmp_path / "engine.yaml"
    path.write_text("""
command: |
  serve --port {port} \\
    --config '{"a": "$HOME; b"}'
environment: {THREADS: 4, FAST: true}
""")
    command = file_command(path, Target(engine=str(path), engine_args=("--more",)))
    port = command.url.rpartition(":")[2]
    assert command.argv == ("serve", "--port", port, "--config", '{"a": "$HOME; b"}', "--more")
    assert (command.environment["THREADS"], command.environment["FAST"]) == ("4", "true")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command: serve", "pass {port}"),
        ("command: ''", "is empty"),
        ("command: a\nenv: {}", "unknown key `env`"),
    ],
)
def test_a_mistake_in_an_engine_file_is_named(tmp_path, text, message):
    (tmp_path / "engine.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        file_command(tmp_path / "engine.yaml", Target())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"urls": ("x",), "engine": "vllm"}, "--engine is for an engine that alh launches"),
        ({"urls": ("x",), "patches": ("auto",)}, "--patch is for an engine that alh launches"),
        ({"urls": ("x",), "engine_args": ("90s",)}, "90s is for an engine that alh launches"),
        ({"patches": ("lookahead",)}, "--patch is for real vLLM"),
        ({"engine": "vllm", "faults": ("x",)}, "--fault is for the embedded engine"),
        ({"engine": "file.yaml", "vllm": Path("x")}, "--vllm goes with --engine vllm"),
        ({"metrics_urls": ("x",)}, "--metrics-url goes with --url"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Target(**options)


@pytest.mark.parametrize(
    "arguments",
    [
        ("--api-key", "first", "hunter2", "--port", "80"),
        ("--config", '{"store": {"api_key": "hunter2"}}', "--port", "80"),
        ("--cache=redis://user:hunter2@cache:6379", "--port", "80"),
        ("env", "TOKEN=hunter2", "serve", "--port", "80"),
    ],
)
def test_a_secret_is_left_out_of_the_stored_command_in_any_form(arguments):
    printable = EngineCommand(argv=arguments, environment={}, url="").printable_argv
    assert "hunter2" not in str(printable)
    assert printable[-2:] == ("--port", "80")
