"""The engine as a process: takes its port, loads the model, and serves until a signal or a failure."""

import asyncio
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING

import uvloop
from aiohttp import web

from alh.engine.api.intake import Intake
from alh.engine.api.routes import Routes
from alh.engine.api.text import Vocabulary
from alh.engine.loop import EngineLoop
from alh.engine.options import Options
from alh.errors import UsageError

if TYPE_CHECKING:
    from alh.engine.build import Engine

_SHUTDOWN_S = 2


def run_server(options: Options, host: str, port: int) -> None:
    """Returns after SIGINT or SIGTERM. Raises whatever broke the engine, once open requests have failed."""
    with _listen(host, port) as listener:
        # Imported once the port is ours, so that a busy one is reported without waiting for torch.
        from alh.engine.build import build_engine

        engine = build_engine(options)
        loop, app = connect(engine, options.served_model_name or options.model)
        limits = engine.limits
        banner = (
            f"alh: serving {options.model} at http://{f'[{host}]' if ':' in host else host}:"
            f"{listener.getsockname()[1]} with {limits.draft_tokens} draft tokens, a context of "
            f"{limits.max_model_len} and {limits.kv_blocks} KV blocks of {limits.block_size}"
        )
        uvloop.run(_serve(loop, app, listener, banner))


def connect(engine: "Engine", model_name: str) -> tuple[EngineLoop, web.Application]:
    config, vocabulary = engine.target.config, Vocabulary(engine.folder)
    eos_tokens = vocabulary.eos_tokens.union(config.eos_token_ids)
    intake = Intake(model_name, vocabulary, config.vocab_size, engine.limits.max_model_len, eos_tokens)
    loop = EngineLoop(engine.scheduler, engine.runner.execute)
    return loop, Routes(loop, intake, engine.limits).application()


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"--port must be between 0 and 65535, not {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise UsageError(
            f"cannot listen on {host}:{port}: {reason}; choose another --port or --host"
        ) from None


async def _serve(loop: EngineLoop, app: web.Application, listener: socket.socket, banner: str) -> None:
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_S)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    stepping = asyncio.create_task(loop.run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stepping.cancel)
    print(banner, file=sys.stderr, flush=True)
    await asyncio.wait([stepping])
    await runner.cleanup()
    if not stepping.cancelled():
        stepping.result()
