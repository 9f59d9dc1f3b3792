"""Turns a target into a server that has given a real completion."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from alh.durations import format_duration
from alh.errors import NotReadyError, UsageError
from alh.launch.command import EngineCommand
from alh.launch.embedded import embedded_command
from alh.launch.engine_file import file_command
from alh.launch.plugin import PluginSetup
from alh.launch.process import EngineProcess
from alh.launch.target import EMBEDDED, VLLM, Target
from alh.launch.vllm import vllm_command
from alh.load.clock import Clock
from alh.load.endpoint import Endpoint, api_key_from, open_session
from alh.load.survey import Model, complete, find_model, trial_request
from alh.load.transport import Transport
from alh.workload.spec import Spec

LOG_NAME = "engine.log"
_POLL_S = 0.2


@dataclass(frozen=True)
class Server:
    transport: Transport
    model: Model
    process: EngineProcess | None = None
    plugin: PluginSetup | None = None


@asynccontextmanager
async def attach(target: Target) -> AsyncIterator[Server]:
    endpoint = Endpoint.parse(target.url or "", api_key_from(os.environ), target.metrics_url)
    async with open_session() as session:
        transport = Transport(session, endpoint, Clock())
        yield Server(transport, await find_model(transport, target.model))


@asynccontextmanager
async def open_server(target: Target, spec: Spec, folder: Path) -> AsyncIterator[Server]:
    """A launched engine keeps its log in `folder`, and ends with the block."""
    if not target.launches:
        async with attach(target) as server:
            yield server
        return
    async with open_session() as session:
        command, plugin = _command(target, spec), None
        if target.patches or target.request_log or target.kv_audit:
            plugin = PluginSetup(folder, target.patches, target.request_log, target.kv_audit)
            command = replace(command, environment=plugin.environment(command.environment))
        transport = Transport(session, command.endpoint, Clock())
        await _refuse_taken_address(transport.endpoint.url)
        with EngineProcess(command, folder / LOG_NAME) as process:
            yield Server(transport, await _wait_until_ready(process, transport, spec.api), process, plugin)


def _command(target: Target, spec: Spec) -> EngineCommand:
    if target.launches not in (EMBEDDED, VLLM):
        return file_command(Path(target.engine or ""), target)
    for argument in target.engine_args:
        if argument.partition("=")[0] in ("--host", "--port"):
            raise UsageError(
                f"alh chooses the engine's address; to set {argument}, use an engine file or --url"
            )
    return (embedded_command if target.launches == EMBEDDED else vllm_command)(target, spec.engine)


async def _refuse_taken_address(url: str) -> None:
    """Otherwise the load would go to whatever is there, and be reported as the engine's."""
    parts = urlsplit(url)
    with suppress(OSError):
        opening = asyncio.open_connection(
            parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        )
        _, writer = await asyncio.wait_for(opening, 2)
        writer.close()
        raise UsageError(f"something already listens at {url}; stop it, or soak it with --url")


async def _wait_until_ready(process: EngineProcess, transport: Transport, api: str) -> Model:
    """`/health` is no proof: it can be green on an engine that dies at its first request."""
    command, problem = process.command, "it accepted a connection and then sent nothing"
    with suppress(TimeoutError):
        async with asyncio.timeout(command.ready_timeout_s):
            while process.exit_status is None:
                try:
                    model = await find_model(transport, command.model)
                    await complete(transport, trial_request(model.id, api, "Hello", 8))
                    return model
                except NotReadyError as error:
                    problem = str(error)
                await asyncio.sleep(_POLL_S)
    if process.exit_status is None:
        cause = f"was not ready after {format_duration(command.ready_timeout_s)} ({problem})"
    else:
        cause = f"exited with status {process.exit_status} before it was ready"
    tail = "".join(f"\n  {line}" for line in process.log_tail())
    raise NotReadyError(
        f"the engine {cause}. " + (f"{process.log_path} ends:{tail}" if tail else "It printed nothing.")
    )
