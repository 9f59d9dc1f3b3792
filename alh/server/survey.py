"""What alh learns about a server before it sends load, by trying."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from alh.errors import UsageError
from alh.server.completion import Completion
from alh.server.dialects import DIALECTS
from alh.server.discovery import refusal, server_version
from alh.server.logprobs import trace_of
from alh.server.metrics import MetricsPage, read_metrics
from alh.server.request import Request
from alh.server.transport import BAD_REQUEST, Response, Transport
from alh.workload.prompt import Prompt

_COMPLETION_TIMEOUT_S = 120
_TRIAL_TOKENS = 16
_MERGED_SHARE = 0.8  # a character of several tokens merges a few by itself
_SHORT_TASK, _SHORT_TASK_TOKENS = "Reply with the one word OK.", 256
# Fields of vLLM's that OpenAI's API lacks, which a strict server refuses, and how to go without each.
_NO_IGNORE_EOS: Mapping[str, object] = {"ignore_eos": None}
_NO_CHUNK_USAGE: Mapping[str, object] = {"stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Survey:
    version: str | None
    metrics: MetricsPage
    tokens_per_word: float | None
    speculating: bool
    gives_exact_counts: bool
    reports_cached_tokens: bool
    gives_logprobs: bool = False
    hits_new_prompts: bool = False  # as a decode node does, which counts what it was sent by the prefill node
    merges_tokens: bool = False  # it has fewer chunks than tokens, as with speculation
    counts_chunk_tokens: bool = True  # each chunk carries usage
    overlooks_ignore_eos: bool = False  # it takes the field, and ends an answer all the same
    body: Mapping[str, object] = field(default_factory=dict)  # to lay over every request's; None removes
    notices: tuple[str, ...] = ()

    @property
    def caching(self) -> bool:
        """False only where the server says that prefix caching is off."""
        return self.metrics.cache_config.get("enable_prefix_caching") != "False"

    @property
    def caches(self) -> int:
        """Each data-parallel engine has its own."""
        return max(len(self.metrics.scrapes), len(self.metrics.ranks))

    @property
    def experiment_rank(self) -> int | None:
        """An experiment has to stay on one cache."""
        return 0 if self.caches > 1 else None

    @property
    def has_counters(self) -> bool:
        """Only these make a page an engine's own. A router's may have a few gauges by the same names."""
        return _has_counters(self.metrics)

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
        """Of one cache. vLLM gives its size in tokens for one engine, and its blocks for all together."""
        config = self.metrics.cache_config
        if (tokens := config.get("kv_cache_size_tokens", "")).isdecimal():
            return int(tokens)
        blocks, size = config.get("num_gpu_blocks", ""), config.get("block_size", "")
        if blocks.isdecimal() and size.isdecimal():
            return int(blocks) // self.caches * int(size)
        return self.metrics.cache_tokens


async def survey(
    transport: Transport, model: str, api: str, sample: str, body: Mapping[str, object] | None = None
) -> Survey:
    """`body` is what the user wants in every request."""
    wanted = body or {}
    first = replace(trial_request(model, api, sample, 1), usage_per_chunk=True)
    once, body = await _first_accepted(transport, first, wanted)
    twice = await complete(transport, trial_request(model, api, sample * 2, 1, body))
    # By now its prefix is cached, so this shows whether the server reports hits.
    request = trial_request(model, api, sample * 2, _TRIAL_TOKENS, body)
    trial = await complete(transport, request)
    metrics = await read_metrics(transport.session, transport.endpoint, transport.clock)
    overlooks_ignore_eos = False
    if not (trial.counts_drafts or metrics.cache_config):
        # Nothing has shown which engine this is, and some give counts only when they are asked.
        for fields in filter(None, (dialect.counts_request for dialect in DIALECTS)):
            asking = replace(request, fields={**fields, **body})
            asked = await transport.send(asking, _COMPLETION_TIMEOUT_S)
            if asked.error is None and asked.completion.speculation:
                trial, body = asked.completion, asking.fields
                break
        overlooks_ignore_eos = await _ends_by_itself(transport, model, api, body)
    return Survey(
        version=await server_version(transport),
        hits_new_prompts=await _hits_new_prompts(transport, replace(first, fields=body), once),
        merges_tokens=trial.chunks < _MERGED_SHARE * (trial.output_tokens or 0),
        counts_chunk_tokens=bool(trial.chunk_tokens),
        metrics=metrics,
        tokens_per_word=_tokens_per_word(once, twice, sample),
        speculating=_is_speculating(trial, metrics),
        gives_exact_counts=trial.counts_drafts,
        reports_cached_tokens=trial.cached_tokens is not None,
        gives_logprobs=await _gives_logprobs(transport, replace(request, fields=body), trial),
        overlooks_ignore_eos=overlooks_ignore_eos,
        body=body,
        notices=("The server refuses `ignore_eos`, so its answers may be shorter than the workload asks.",)
        if "ignore_eos" in body.keys() - wanted.keys()
        else (),
    )


async def survey_replicas(
    replicas: Sequence[Transport], model: str, api: str, sample: str, body: Mapping[str, object] | None = None
) -> Survey:
    """That of the smallest cache. A replica that tells less than the others would have its types pass unseen."""
    first, *others = [await survey(replica, model, api, sample, body) for replica in replicas]
    for replica, other in zip(replicas[1:], others, strict=True):
        for what, differs in (
            ("gives counts of accepted tokens", other.gives_exact_counts != first.gives_exact_counts),
            ("has prefix caching on", other.caching != first.caching),
            ("reports cached tokens", other.reports_cached_tokens != first.reports_cached_tokens),
            ("reports new prompts as cached", other.hits_new_prompts != first.hits_new_prompts),
            ("takes every field of alh's requests", other.body != first.body),
        ):
            if differs:
                raise UsageError(
                    f"only one of {replicas[0].endpoint.url} and {replica.endpoint.url} {what}; "
                    "start them alike, or soak each by itself"
                )
    smallest = min((first, *others), key=lambda found: found.cache_tokens or math.inf)
    return replace(smallest, gives_logprobs=all(found.gives_logprobs for found in (first, *others)))


async def _first_accepted(
    transport: Transport, request: Request, wanted: Mapping[str, object]
) -> tuple[Completion, Mapping[str, object]]:
    """The answer, and the body that got it, with as few fields left out as the server allows."""
    for omissions in ({}, _NO_IGNORE_EOS, _NO_CHUNK_USAGE, {**_NO_IGNORE_EOS, **_NO_CHUNK_USAGE}):
        body = {**omissions, **wanted}
        response = await transport.send(replace(request, fields=body), _COMPLETION_TIMEOUT_S)
        if response.status not in BAD_REQUEST:
            break
    return _successful(transport, request, response), body


async def _gives_logprobs(transport: Transport, request: Request, plain: Completion) -> bool:
    """And drafts all the same: older releases make no drafts for a request that asks for them."""
    response = await transport.send(replace(request, asks_logprobs=True), _COMPLETION_TIMEOUT_S)
    if response.error or not trace_of(response.completion, ""):
        return False
    return _has_drafts(response.completion) or not _has_drafts(plain)


async def _hits_new_prompts(transport: Transport, request: Request, answer: Completion) -> bool:
    """An earlier run may have sent the same sample, so a hit on that is tried again with its words in a new order."""
    words = request.prompt.text.split()

    def is_hit(completion: Completion) -> bool:
        cached, prompt = completion.cached_tokens, completion.prompt_tokens
        return bool(cached and prompt and prompt - cached < len(words) / 2 < cached)

    if not is_hit(answer):
        return False
    prompt = structs.replace(
        request.prompt, tail="".join(f" {word}" for word in random.sample(words, len(words)))
    )
    return is_hit(await complete(transport, replace(request, prompt=prompt)))


def _has_drafts(completion: Completion) -> bool:
    if completion.speculation:
        return bool(completion.speculation.steps)
    return max(completion.chunk_tokens, default=0) > 1


async def _ends_by_itself(transport: Transport, model: str, api: str, body: Mapping[str, object]) -> bool:
    request = trial_request(model, api, _SHORT_TASK, _SHORT_TASK_TOKENS, body)
    if not request.settings().get("ignore_eos"):
        return False
    completion = (await transport.send(request, _COMPLETION_TIMEOUT_S)).completion
    return completion.finish_reason == "stop" and (completion.output_tokens or 0) < _SHORT_TASK_TOKENS - 1


def _tokens_per_word(once: Completion, twice: Completion, sample: str) -> float | None:
    """From the sample once and twice over, since the difference leaves out what the template adds."""
    if not once.prompt_tokens or not twice.prompt_tokens or twice.prompt_tokens <= once.prompt_tokens:
        return None
    return (twice.prompt_tokens - once.prompt_tokens) / sample.count(" ")


def _is_speculating(trial: Completion, metrics: MetricsPage) -> bool:
    if trial.speculation or (trial.tokens_per_step or 0) > 1:
        return True
    if any(scrape.spec_steps is not None for scrape in metrics.scrapes):
        return True
    return not _has_counters(metrics) and max(trial.chunk_tokens, default=0) > 1


def _has_counters(metrics: MetricsPage) -> bool:
    return any(each.output_tokens is not None or each.prompt_tokens is not None for each in metrics.scrapes)


def trial_request(
    model: str, api: str, text: str, max_tokens: int, body: Mapping[str, object] | None = None
) -> Request:
    prompt = Prompt("trial", None, text, max_tokens)
    return Request(model, api, prompt, usage_per_chunk=max_tokens > 1, fields=body or {})


async def greet(transport: Transport, model: str, api: str) -> Completion:
    """A short completion that has to succeed, on a strict server too."""
    return (await _first_accepted(transport, trial_request(model, api, "Hello", 8), {}))[0]


async def complete(transport: Transport, request: Request) -> Completion:
    """A completion that has to succeed."""
    return _successful(transport, request, await transport.send(request, _COMPLETION_TIMEOUT_S))


def _successful(transport: Transport, request: Request, response: Response) -> Completion:
    if response.error is None:
        return response.completion
    hint = "; for a model with no chat template, set `api: completions` in the workload"
    problem = response.error + (hint if response.blames_template else "")
    raise refusal(transport, request.path, response.status, problem)
