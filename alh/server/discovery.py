"""What a server says of itself when asked: its models and its version."""

from typing import Any, TypeVar

import aiohttp
import msgspec

from alh.errors import NotReadyError, UsageError
from alh.server.completion import error_message
from alh.server.dialects import DIALECTS, Dialect, Unknown
from alh.server.endpoint import UNAUTHORIZED, describe_failure, read_at_most
from alh.server.transport import Transport

_GET_TIMEOUT_S = 10
_GET_BYTES = 4 * 1024 * 1024
# vLLM's and SGLang's name for it, then LiteLLM's and Dynamo's.
_CONTEXT_FIELDS = ("max_model_len", "max_input_tokens", "context_window")
_NO_SUCH_ROUTE = (404, 405, 501)
_Body = TypeVar("_Body")


class Model(msgspec.Struct, frozen=True):
    id: str
    max_model_len: int | None = None
    owned_by: object = None  # engines put their own name here

    @property
    def dialect(self) -> Dialect:
        return next((dialect for dialect in DIALECTS if dialect.owner == self.owned_by), Unknown())

    @property
    def has_known_engine(self) -> bool:
        return self.dialect in DIALECTS


class _NoRouteError(UsageError):
    pass


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]

    def __post_init__(self) -> None:
        msgspec.convert(self.data, list[Model])  # so that a bad entry is an error of decoding


class _SchedulerConfig(msgspec.Struct):
    async_scheduling: bool | None = None


class _VllmConfig(msgspec.Struct):
    scheduler_config: _SchedulerConfig


class _ServerInfo(msgspec.Struct):
    vllm_config: _VllmConfig


class _Version(msgspec.Struct):
    version: str


async def find_model(transport: Transport, name: str | None) -> Model:
    """The named model, or the server's first."""
    try:
        cards = (await get_json(transport, "/v1/models", _Models)).data
    except _NoRouteError as error:
        if name is None:
            raise UsageError(f"{error}, or give --model if the server lists none") from None
        return Model(name)
    for card in cards:
        if name in (None, card["id"]):
            contexts = (*map(card.get, _CONTEXT_FIELDS), *(each.context_tokens(card) for each in DIALECTS))
            context = next((tokens for tokens in contexts if isinstance(tokens, int) and tokens > 0), None)
            model = Model(card["id"], context, card.get("owned_by"))
            if not model.dialect.keeps_connections:
                transport.stop_reusing_connections()
            return model
    served = transport.endpoint.printable(", ".join(card["id"] for card in cards))
    if not cards:
        raise NotReadyError(f"{transport.endpoint.url} serves no model yet")
    raise UsageError(f"{transport.endpoint.url} does not serve {name!r}; for --model it has {served}")


async def find_dialect(transport: Transport) -> Dialect | None:
    try:
        model = await find_model(transport, None)
    except (UsageError, NotReadyError):
        return None
    return model.dialect if model.has_known_engine else None


async def server_version(transport: Transport) -> str | None:
    try:
        return transport.endpoint.printable((await get_json(transport, "/version", _Version)).version)
    except (UsageError, NotReadyError):
        return None


async def schedules_in_step(transport: Transport) -> bool:
    """Whether a vLLM in its development mode says that async scheduling is off."""
    try:
        info = await get_json(transport, "/server_info?config_format=json", _ServerInfo)
    except (UsageError, NotReadyError):
        return False
    return info.vllm_config.scheduler_config.async_scheduling is False


async def get_json(transport: Transport, path: str, kind: type[_Body]) -> _Body:
    url = transport.endpoint.url + path
    options: dict[str, Any] = {
        "timeout": aiohttp.ClientTimeout(total=_GET_TIMEOUT_S),
        "allow_redirects": False,
    }
    try:
        async with transport.session.get(
            url, headers=transport.endpoint.headers_for(url), **options
        ) as response:
            body = await read_at_most(response, _GET_BYTES)
    except aiohttp.ClientSSLError as error:
        raise UsageError(f"{url}: {describe_failure(error)}") from None
    except (aiohttp.ClientError, OSError) as error:
        problem = transport.endpoint.printable(describe_failure(error))
        raise refusal(transport, path, None, f"{problem}; is the server up at that address?") from None
    if response.status != 200:
        problem = transport.endpoint.printable(f"HTTP {response.status}: {error_message(body)}")
        if response.status in _NO_SUCH_ROUTE:
            raise _NoRouteError(f"{url}: {problem}; check --url")
        raise refusal(transport, path, response.status, problem)
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise UsageError(f"{url} does not answer like an OpenAI-compatible server; check --url") from None


def refusal(transport: Transport, path: str, status: int | None, problem: str) -> UsageError | NotReadyError:
    url = transport.endpoint.url + path
    if status in UNAUTHORIZED:
        return UsageError(f"{url}: HTTP {status}; {transport.endpoint.advice_on_refusal(url)}")
    if status is not None and 300 <= status < 500 and status not in (408, 429):
        return UsageError(f"{url}: {problem}" + ("; check --url" if status < 400 or status == 404 else ""))
    return NotReadyError(f"{url}: {problem}")
