"""What a server says of itself when asked: its models and its version."""

from typing import Any, TypeVar

import aiohttp
import msgspec

from alh.errors import NotReadyError, UsageError
from alh.server.completion import error_message
from alh.server.endpoint import UNAUTHORIZED, describe_failure, read_at_most
from alh.server.transport import Transport

_GET_TIMEOUT_S = 10
_GET_BYTES = 4 * 1024 * 1024
_Body = TypeVar("_Body")


class Model(msgspec.Struct, frozen=True):
    id: str
    max_model_len: int | None = None
    owned_by: object = None  # engines put their own name here
    meta: object = None

    @property
    def metrics_route(self) -> str:
        """TensorRT-LLM's /metrics is a queue of statistics, which a reader takes from everyone else."""
        return "/prometheus/metrics" if self.owned_by == "tensorrt_llm" else "/metrics"

    @property
    def has_known_engine(self) -> bool:
        return self.owned_by in ("vllm", "sglang", "tensorrt_llm", "llamacpp")

    def with_context(self) -> "Model":
        """llama.cpp gives a slot's context under `meta`."""
        tokens = self.meta.get("n_ctx") if isinstance(self.meta, dict) else None
        is_given = isinstance(tokens, int) and tokens > 0 and not self.max_model_len
        return msgspec.structs.replace(self, max_model_len=tokens) if is_given else self


class _Models(msgspec.Struct):
    data: list[Model]


class _Version(msgspec.Struct):
    version: str


async def find_model(transport: Transport, name: str | None) -> Model:
    """The named model, or the server's first."""
    models = (await _get(transport, "/v1/models", _Models)).data
    for model in models:
        if name in (None, model.id):
            if model.owned_by == "llamacpp":
                # It promises keep-alive and then hangs up after a stream, which the next request would race.
                transport.stop_reusing_connections()
            return model.with_context()
    served = transport.endpoint.printable(", ".join(model.id for model in models))
    if not models:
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
