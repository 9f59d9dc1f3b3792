"""The command for any other server, from a small YAML file. No shell ever sees it."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from alh.errors import UsageError
from alh.files.settings import read_settings
from alh.launch.command import DEFAULT_READY_TIMEOUT_S, LOOPBACK, EngineCommand, free_port
from alh.launch.target import EMBEDDED, VLLM, Target


class EngineFile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: str | list[str]
    environment: dict[str, str] = {}
    url: str = f"http://{LOOPBACK}:{{port}}"
    metrics_url: str | None = None
    ready_timeout_s: Annotated[float, Meta(gt=0, le=86400)] = DEFAULT_READY_TIMEOUT_S


def file_command(path: Path, target: Target) -> EngineCommand:
    if not path.exists():
        raise UsageError(f"--engine takes `{EMBEDDED}`, `{VLLM}` or a YAML file, and {path} does not exist")
    file = read_settings(path, EngineFile)
    port = str(free_port())

    def fill(word: str) -> str:
        # Not str.format: arguments are often JSON.
        return word.replace("{port}", port)

    try:
        words = (
            shlex.split(file.command.replace("\\\n", " ")) if isinstance(file.command, str) else file.command
        )
    except ValueError as error:
        raise UsageError(f"{path}: cannot split `command` into words: {error}") from None
    if not words:
        raise UsageError(f"{path}: `command` is empty")
    argv = tuple(map(fill, (*words, *target.engine_args)))
    environment = {name: fill(value) for name, value in file.environment.items()}
    if "{port}" in file.url and not any(port in word for word in (*argv, *environment.values())):
        raise UsageError(
            f"{path}: pass {{port}} in `command` or `environment`, or give the server's own `url`"
        )
    return EngineCommand(
        argv=argv,
        environment={**os.environ, **environment},
        url=fill(file.url),
        metrics_url=file.metrics_url and fill(file.metrics_url),
        model=target.model,
        ready_timeout_s=file.ready_timeout_s,
    )
