"""What alh learns about a server before it sends load, by asking and by trying."""

from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
import msgspec

from alh.errors import NotReadyError, UsageError
from alh.load.completion import Completion, error_message
from alh.load.endpoint import KEY_VARIABLES, describe_failure, read_at_most
from alh.load.metrics import Reading, read_metrics
from alh.load.transport import Request, Transport
from alh.workload.prompt import Prompt

_GET_TIMEOUT_S = 10
_GET_BYTES = 4 * 1024 * 1024
_COMPLETION_TIMEOUT_S = 120
_TRIAL_TOKENS = 16
_Body = TypeVar("_Body")


class Model(msgspec.Struct, frozen=True):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[Model]


class _Version(msgspec.Struct):
    version: str


@dataclass(frozen=True)
class Survey:
    version: str | None
    metrics: Reading
    tokens_per_word: float | None
    speculating: bool
    gives_exact_counts: bool
    reports_cached_tokens: bool

    @property
    def caching(self) -> bool:
        """False only where the server says that prefix caching is off."""
        return self.metrics.cache_config.get("enable_prefix_caching") != "False"

    @property
    def experiment_rank(self) -> int | None:
        """Each data-parallel engine has a cache of its own, so an experiment has to stay on one."""
        return 0 if len(self.metrics.scrapes) > 1 else None

    @property
    def block_tokens(self) -> int | None:
        """The steps in which hits come. On hybrid models the largest group's blocks decide."""
        config = self.metrics.cache_config
        names = ["block_size", "effective_attention_block_size", "cache_hit_alignment_tokens"]
        if config.get("mamba_cache_mode", "none") != "none":
            names.append("mamba_block_size")
        return (
            max((int(config[name]) for name in names if config.get(name, "").isdecimal()), default=0) or None
        )

    @property
    def cache_tokens(self) -> int | None:
        config = self.metrics.cache_config
        try:
            return int(config.get("kv_cache_size_tokens", ""))
        except ValueError:
            blocks, size = config.get("num_gpu_blocks", ""), config.get("block_size", "")
            return int(blocks) * int(size) if blocks.isdecimal() and size.isdecimal() else None


async def find_model(transport: Transport, name: str | None) -> Model:
    """The named model, or the server's first."""
    models = (await _get(transport, "/v1/models", _Models)).data
    for model in models:
        if name in (None, model.id):
            return model
    served = transport.endpoint.printable(", ".join(model.id for model in models))
    if not models:
        raise NotReadyError(f"{transport.endpoint.url} serves no model yet")
    raise UsageError(f"{transport.endpoint.url} does not serve {name!r}; it has {served}")


async def tokens_per_word(transport: Transport, model: str, api: str, sample: str) -> float | None:
    """Counts the sample once and twice over, since the difference leaves out what the template adds."""
    once = await complete(transport, trial_request(model, api, sample, 1))
    twice = await complete(transport, trial_request(model, api, sample * 2, 1))
    if not once.prompt_tokens or not twice.prompt_tokens or twice.prompt_tokens <= once.prompt_tokens:
        return None
    return (twice.prompt_tokens - once.prompt_tokens) / sample.count(" ")


async def server_version(transport: Transport) -> str | None:
    try:
        return transport.endpoint.printable((await _get(transport, "/version", _Version)).version)
    except (UsageError, NotReadyError):
        return None


async def survey(transport: Transport, model: str, api: str, sample: str) -> Survey:
    ratio = await tokens_per_word(transport, model, api, sample)
    # By now its prefix is cached, so this shows whether the server reports hits.
    trial = await complete(transport, trial_request(model, api, sample * 2, _TRIAL_TOKENS))
    metrics = await read_metrics(transport.session, transport.endpoint, transport.clock)
    if any(scrape.error for scrape in metrics.scrapes):
        speculating = max(trial.chunk_tokens, default=0) > 1
    else:
        speculating = any(scrape.spec_steps is not None for scrape in metrics.scrapes)
    return Survey(
        version=await server_version(transport),
        metrics=metrics,
        tokens_per_word=ratio,
        speculating=speculating or trial.speculation is not None,
        gives_exact_counts=trial.speculation is not None,
        reports_cached_tokens=trial.cached_tokens is not None,
    )


def trial_request(model: str, api: str, text: str, max_tokens: int) -> Request:
    return Request(model, api, Prompt("trial", None, text, max_tokens), usage_per_chunk=max_tokens > 1)


async def complete(transport: Transport, request: Request) -> Completion:
    """A completion that has to succeed."""
    response = await transport.send(request, _COMPLETION_TIMEOUT_S)
    if response.error is None:
        return response.completion
    hint = "; for a model with no chat template, set `api: completions` in the workload"
    problem = response.error + (hint if "template" in response.error else "")
    raise _failure(transport, request.path, response.status, problem)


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
    except (aiohttp.ClientError, OSError) as error:
        raise _failure(transport, path, None, f"{describe_failure(error)}; is the server up?") from None
    if response.status != 200:
        problem = transport.endpoint.printable(f"HTTP {response.status}: {error_message(body)}")
        raise _failure(transport, path, response.status, problem)
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise UsageError(f"{url} does not answer like an OpenAI-compatible server; check --url") from None


def _failure(transport: Transport, path: str, status: int | None, problem: str) -> UsageError | NotReadyError:
    url = transport.endpoint.url + path
    if status in (401, 403):
        wanted = "refused the API key" if transport.endpoint.api_key else "needs an API key"
        return UsageError(f"{url} {wanted} (HTTP {status}); set {KEY_VARIABLES[0]}")
    if status is not None and 300 <= status < 500 and status not in (408, 429):
        return UsageError(f"{url}: {problem}" + ("; check --url" if status < 400 or status == 404 else ""))
    return NotReadyError(f"{url}: {problem}")
