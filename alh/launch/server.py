"""Turns a target into a server that has given a real completion."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

from alh.durations import format_duration
from alh.errors import NotReadyError, UsageError
from alh.launch.command import EngineCommand, embedded_command, file_command
from alh.launch.plugin import PluginSetup
from alh.launch.process import EngineProcess
from alh.launch.target import EMBEDDED, MAX_URLS, VLLM, Target
from alh.launch.vllm import vllm_command
from alh.server.clock import Clock
from alh.server.discovery import Model, find_model
from alh.server.endpoint import Endpoint, checked_url, open_session, origin
from alh.server.fronts import Front, find_front
from alh.server.metrics import read_metrics
from alh.server.survey import greet
from alh.server.transport import Transport
from alh.workload.spec import Spec

LOG_NAME = "engine.log"
_POLL_S = 0.2


@dataclass(frozen=True)
class Server:
    transport: Transport  # to the first replica, which experiments go to
    model: Model
    process: EngineProcess | None = None
    plugin: PluginSetup | None = None
    other_replicas: tuple[Transport, ...] = ()
    workers: tuple[Endpoint, ...] = ()  # where the metrics are; empty if each replica has its own
    front: Front | None = None  # what the first replica's address really is, if no engine

    @property
    def replicas(self) -> tuple[Transport, ...]:
        return (self.transport, *self.other_replicas)

    def withhold_messages(self) -> None:
        """Call it before a user's own text is sent, which any later error or line of the log may quote."""
        for replica in self.replicas:
            replica.withhold_messages()
        if self.process:
            self.process.withhold_messages()


@asynccontextmanager
async def attach(target: Target) -> AsyncIterator[Server]:
    clock = Clock()
    endpoints = [target.access.applied_to(Endpoint.parse(url)) for url in target.urls]
    workers = [_worker(checked_url(url), endpoints) for url in target.metrics_urls]
    _refuse_repeats("--url", [endpoint.url for endpoint in endpoints])
    _refuse_repeats("--metrics-url", [worker.metrics_url for worker in workers])
    async with open_session(target.access.tls()) as session:
        replicas: list[Transport] = []
        models: list[Model] = []
        fronts: list[Front | None] = []
        for endpoint in endpoints:
            transport = Transport(session, endpoint, clock)
            model = await find_model(transport, models[0].id if models else target.model)
            fronts.append(await (find_front(transport, None) if workers else front_of(transport, model)))
            replicas.append(transport)
            models.append(model)
        allowed = (worker for front in fronts if front for worker in front.allowed_workers(target.access))
        workers = workers or list(dict.fromkeys(allowed))[:MAX_URLS]
        for transport, model, worker in zip(replicas, models, cycle(workers)):
            _locate_metrics(transport, model, worker.metrics_url)
        shortest = min(models, key=lambda model: model.max_model_len or math.inf)
        yield Server(
            replicas[0], shortest, other_replicas=tuple(replicas[1:]), workers=tuple(workers), front=fronts[0]
        )


@asynccontextmanager
async def open_server(
    target: Target, spec: Spec, folder: Path, announce: Callable[[str], None] = lambda _: None
) -> AsyncIterator[Server]:
    """A launched engine keeps its log in `folder`, and ends with the block."""
    if not target.launches:
        async with attach(target) as server:
            yield server
        return
    async with open_session(target.access.tls()) as session:
        command, plugin = _command(target, spec), None
        if target.patches or target.request_log or target.kv_audit:
            plugin = PluginSetup(folder, target.patches, target.request_log, target.kv_audit)
            command = replace(command, environment=plugin.environment(command.environment))
        endpoint = target.access.applied_to(command.endpoint)
        transport = Transport(session, endpoint, Clock())
        await _refuse_taken_address(endpoint.url)
        command = replace(command, sent_secrets=tuple(filter(None, endpoint.secrets)))
        with EngineProcess(command, folder / LOG_NAME) as process:
            announce(f"starting the engine ({target.launches}); its log goes to {process.log_path}")
            model = await _wait_until_ready(process, transport, spec.api)
            _locate_metrics(transport, model, command.metrics_url and endpoint.metrics_url)
            yield Server(transport, model, process, plugin)


async def front_of(transport: Transport, model: Model) -> Front | None:
    """It leaves the transport reading the metrics at its own address."""
    _locate_metrics(transport, model, None)
    page = await read_metrics(transport.session, transport.endpoint, transport.clock)
    return await find_front(transport, page, model.id)


def _worker(metrics_url: str, endpoints: Sequence[Endpoint]) -> Endpoint:
    """With the headers of the replica at that origin, if there is one."""
    owner = next((endpoint for endpoint in endpoints if endpoint.is_at(metrics_url)), endpoints[0])
    return replace(owner, metrics_url=metrics_url if urlsplit(metrics_url).path else f"{metrics_url}/metrics")


def _locate_metrics(transport: Transport, model: Model, given_url: str | None) -> None:
    metrics_url = given_url or transport.endpoint.url + model.dialect.metrics_route
    transport.endpoint = replace(transport.endpoint, metrics_url=metrics_url)


def _refuse_repeats(option: str, urls: Sequence[str]) -> None:
    if repeated := next((url for url in urls if urls.count(url) > 1), None):
        raise UsageError(f"{option} {repeated} is given twice")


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
    _, host, port = origin(url)
    with suppress(OSError):
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), 2)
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
                    await greet(transport, model.id, api)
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
