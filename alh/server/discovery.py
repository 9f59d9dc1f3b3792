"""What a server says of itself when asked: its models and its version."""

from typing import Any, TypeVar

import aiohttp
import msgspec

from alh.errors import NotReadyError, UsageError
from alh.server.completion import error_message
from alh.server.dialects import DIALECTS, Dialect, Vllm
from alh.server.endpoint import UNAUTHORIZED, describe_failure, read_at_most
from alh.server.transport import Transport

_GET_TIMEOUT_S = 10
_GET_BYTES = 4 * 1024 * 1024
_Body = TypeVar("_Body")


class Model(msgspec.Struct, frozen=True):
    id: str
    max_model_len: int | None = None
    owned_by: object = None  # engines put their own name here

    @property
    def dialect(self) -> Dialect:
        return next((dialect for dialect in DIALECTS if dialect.owner == self.owned_by), Vllm())

    @property
    def has_known_engine(self) -> bool:
        return self.dialect.owner == self.owned_by


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]

    def __post_init__(self) -> None:
        msgspec.convert(self.data, list[Model])  # so that a bad entry is an error of decoding


class _Version(msgspec.Struct):
    version: str


async def find_model(transport: Transport, name: str | None) -> Model:
    """The named model, or the server's first."""
    cards = (await _get(transport, "/v1/models", _Models)).data
    for card in cards:
        if name in (None, card["id"]):
            contexts = (card.get("max_model_len"), *(dialect.context_tokens(card) for dialect in DIALECTS))
            model = Model(card["id"], next(filter(None, contexts), None), card.get("owned_by"))
            if not model.dialect.keeps_connections:
                transport.stop_reusing_connections()
            return model
    served = transport.endpoint.printable(", ".join(card["id"] for card in cards))
    if not cards:
        raise NotReadyError(f"{transport.endpoint.url} serves no model yet")
    raise UsageError(f"{transport.endpoint.url} does not serve {name!r}; for --model it has {served}")


async def server_version(transport: Transport) -> str | None:
    try:
        return transport.endpoint.printable((await _get(transport, "/version", _Version)).version)
    except (UsageError, NotReadyError):
        return None


async def _get(transport: Transport, path: str, kind: type[_Body]) -> _Body:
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
