"""The command for real vLLM. The user's own arguments come last, so they win."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from alh.canary import ADAPTER_MARKS, MODEL_NAME, PAIR_NAMES, adapter_path, pair_paths
from alh.errors import UsageError
from alh.launch.command import LOOPBACK, EngineCommand, free_port
from alh.launch.target import Target
from alh.workload.spec import EngineSettings

_EXACT_COUNTS = "--per-request-spec-decode-metrics"  # from 0.29
_SPECULATION = ("--speculative-config", "--speculative_config", "-sc")
_SPECULATION_OFF = (_SPECULATION[0], "None")
_SPECULATION_FLAG = re.compile(r"--spec(ulative)?[-_]|-sc\b")  # and not --specialize-active-lora
_FIND_PACKAGE = "import importlib.util as u; print(*u.find_spec('vllm').submodule_search_locations)"
_FIND_VERSION = "import importlib.metadata as m; print(m.version('vllm'))"
_ASK_TIMEOUT_S = 180


def vllm_command(target: Target, settings: EngineSettings) -> EngineCommand:
    executable = _find_executable(target.vllm)
    model, port = target.model or MODEL_NAME, free_port()
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    }
    argv = [executable, "serve", *(_canary_arguments(model, settings) if model in PAIR_NAMES else [model])]
    if model in PAIR_NAMES and _is_for_cpu(executable, defaults | dict(os.environ)):
        argv.append("--enforce-eager")  # a CPU has no graphs; on a GPU it would cost 3/4 of the throughput
        # More threads only slow a model this small, and pinning them would fight the load generator.
        defaults |= {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        defaults["TORCHDYNAMO_DISABLE"] = "1"  # older releases compile for a minute even in eager mode
    environment = defaults | dict(os.environ)
    argv += [
        "--host",
        LOOPBACK,
        "--port",
        str(port),
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
    ]
    flags = {argument.partition("=")[0].replace("_", "-") for argument in target.engine_args}
    if model == MODEL_NAME and "--enable-lora" in flags and "--lora-modules" not in flags:
        argv += ["--lora-modules", *(f"{name}={adapter_path(name)}" for name in ADAPTER_MARKS)]
    if settings.max_sequences:
        argv += ["--max-num-seqs", str(settings.max_sequences)]
    speculating = any(_SPECULATION_FLAG.match(argument) for argument in (*argv, *target.engine_args))
    if (
        speculating
        and target.engine_args[-2:] != _SPECULATION_OFF
        and _has_flag(executable, _EXACT_COUNTS, environment)
    ):
        argv += [_EXACT_COUNTS, "summary"]
    return EngineCommand(
        argv=(*argv, *target.engine_args), environment=environment, url=f"http://{LOOPBACK}:{port}"
    )


def with_draft_tokens(target: Target, count: int) -> Target:
    """With its own speculation at this length, or with none for 0. Of a flag that is given twice, the last holds."""
    model = target.model or MODEL_NAME
    arguments = [
        *(_canary_arguments(model, EngineSettings()) if model in PAIR_NAMES else ()),
        *target.engine_args,
    ]
    words = [
        word
        for argument in arguments
        for word in (argument.split("=", 1) if argument[:1] == "-" else [argument])
    ]
    given = [value for flag, value in pairwise(words) if flag in _SPECULATION]
    try:
        config = {**json.loads(given[-1]), "num_speculative_tokens": count}
    except (IndexError, ValueError, TypeError):
        raise UsageError(
            "--draft-tokens needs the drafter: give --speculative-config after --, as one JSON object"
        ) from None
    last = (_SPECULATION[0], json.dumps(config)) if count else _SPECULATION_OFF
    return replace(target, engine_args=(*target.engine_args, *last))


def _find_executable(given: Path | None) -> str:
    """`given` is the program or the virtual environment that holds it."""
    if given is None:
        beside_alh = Path(sys.executable).with_name("vllm")
        if found := shutil.which("vllm") or shutil.which(beside_alh):
            return str(found)
        raise UsageError("there is no `vllm` on PATH; name it, or its virtual environment, with --vllm")
    for candidate in (given / "bin" / "vllm", given.absolute(), given):
        if found := shutil.which(candidate):
            return str(Path(found).absolute())
    raise UsageError(f"--vllm {given} {_why_not(given)}")


def _why_not(given: Path) -> str:
    if (given / "bin" / "vllm").exists():
        return "has a bin/vllm that cannot be run; check its permissions"
    if (given / "pyvenv.cfg").exists():
        return "is a virtual environment with no bin/vllm; install vLLM in it"
    cause = "is neither a program nor a virtual environment" if given.exists() else "does not exist"
    return f"{cause}; name the `vllm` program, or the virtual environment that it is installed in"


def _canary_arguments(name: str, settings: EngineSettings) -> list[str]:
    target, draft = pair_paths(name)
    speculation = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": settings.draft_tokens}
    return [
        str(target),
        *("--served-model-name", name),
        *("--speculative-config", json.dumps(speculation)),
        *("--block-size", "32"),  # the CPU build refuses 16
        *("--kv-cache-memory-bytes", "1G"),
        *("--gpu-memory-utilization", "0.1"),
    ]


def _is_for_cpu(executable: str, environment: Mapping[str, str]) -> bool:
    """A build for CPU says so in its version, such as `0.32.0+cpu`. On macOS there is no other."""
    version = _ask_python(executable, _FIND_VERSION, environment) or _ask(
        environment, executable, "--version"
    )
    return "cpu" in version or sys.platform == "darwin"


def _has_flag(executable: str, flag: str, environment: Mapping[str, str]) -> bool:
    """Asks the source, since a build from a branch has no telling version and `--help` takes many seconds."""
    package = _ask_python(executable, _FIND_PACKAGE, environment)
    arguments = Path(package, "engine", "arg_utils.py")
    if package and arguments.is_file():
        return flag.encode() in arguments.read_bytes()
    return flag in _ask(environment, executable, "serve", "--help=all")


def _ask_python(executable: str, code: str, environment: Mapping[str, str]) -> str:
    return _ask(environment, Path(executable).resolve().with_name("python"), "-c", code)


def _ask(environment: Mapping[str, str], *argv: str | Path) -> str:
    try:
        done = subprocess.run(argv, env=environment, capture_output=True, timeout=_ASK_TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace").strip()
