"""What to run for an engine and where it will answer, with a form of it that is safe to store."""

import os
import re
import shlex
import socket
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from alh.errors import ENGINE_LIBRARIES, UsageError, require_libraries
from alh.files.settings import read_settings
from alh.launch.target import EMBEDDED, VLLM, Target
from alh.server.endpoint import Endpoint
from alh.server.redaction import redact
from alh.workload.spec import EngineSettings

LOOPBACK = "127.0.0.1"
DEFAULT_READY_TIMEOUT_S = 1800.0  # a large model can take this long to download and compile

_SECRET_NAME = re.compile(r"(api[-_]?key|secret([-_]\w+)*|password|(^|[-_])token)$", re.IGNORECASE)
_JSON_SETTING = re.compile(r'"([\w.-]+)"\s*:\s*"([^"]+)"')
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# Without -P, a file in the user's folder could stand in for a module.
PYTHON_MODULE = (sys.executable, "-P", "-m")


@dataclass(frozen=True, kw_only=True)
class EngineCommand:
    argv: tuple[str, ...] = field(repr=False)
    environment: Mapping[str, str] = field(repr=False)
    url: str
    metrics_url: str | None = None
    model: str | None = None  # the name to ask for; None takes the server's first
    ready_timeout_s: float = DEFAULT_READY_TIMEOUT_S
    sent_secrets: tuple[str, ...] = field(default=(), repr=False)  # in headers, which the engine may log

    @property
    def endpoint(self) -> Endpoint:
        """With the key that the engine was told to require, or else the user's."""
        keys = [value for name, value in self._settings() if re.fullmatch("--api[-_]key|VLLM_API_KEY", name)]
        endpoint = Endpoint.parse(self.url, metrics_url=self.metrics_url)
        return replace(endpoint, api_key=keys[0]) if keys else endpoint

    @property
    def secrets(self) -> list[str]:
        named = [value for name, value in self._settings() if _SECRET_NAME.search(name)]
        passwords = _URL_PASSWORD.findall(" ".join((*self.argv, *self.environment.values())))
        return [*named, *passwords, *self.sent_secrets]

    @property
    def printable_argv(self) -> tuple[str, ...]:
        """Without secrets, and without the working folder's path, since reports get passed around."""
        here = re.compile(rf"""(?<![^\s"'=]){re.escape(str(Path.cwd()))}/""")
        return tuple(redact(here.sub("", argument), self.secrets) for argument in self.argv)

    def _settings(self) -> Iterator[tuple[str, str]]:
        """Every `--name value...`, `name=value`, JSON string and variable, also inside a shell's script."""
        words = [word.strip("'\"") for argument in self.argv for word in argument.split()]
        flag, spaced = "", []
        for word in words:
            if re.match(r"--|-\w{1,3}$", word):
                flag = word
            else:
                spaced.append((flag, word))
        in_json = _JSON_SETTING.findall(" ".join(self.argv))
        joined = [(name, value.strip("'\"")) for name, _, value in (word.partition("=") for word in words)]
        return (
            (name, value) for name, value in (*spaced, *joined, *in_json, *self.environment.items()) if value
        )


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


def embedded_command(target: Target, settings: EngineSettings) -> EngineCommand:
    """The command for alh's own engine."""
    require_libraries(ENGINE_LIBRARIES, "without --url or --engine, alh launches its embedded engine. That")
    port = free_port()
    argv = [*PYTHON_MODULE, "alh", "serve", "--host", LOOPBACK, "--port", str(port)]
    argv += ["--draft-tokens", str(settings.draft_tokens)]
    if target.model:
        argv += ["--model", target.model]
    if target.device:
        argv += ["--device", target.device]
    if settings.max_sequences:
        argv += ["--max-num-seqs", str(settings.max_sequences)]
    if settings.kv_blocks:
        argv += ["--kv-blocks", str(settings.kv_blocks)]
    for fault in target.faults:
        argv += ["--fault", fault]
    return EngineCommand(
        argv=(*argv, *target.engine_args), environment=os.environ, url=f"http://{LOOPBACK}:{port}"
    )


class EngineFile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: str | list[str]
    environment: dict[str, str] = {}
    url: str = f"http://{LOOPBACK}:{{port}}"
    metrics_url: str | None = None
    ready_timeout_s: Annotated[float, Meta(gt=0, le=86400)] = DEFAULT_READY_TIMEOUT_S


def file_command(path: Path, target: Target) -> EngineCommand:
    """The command for any other server, from a small YAML file. No shell ever sees it."""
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
