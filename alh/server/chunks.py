"""The parts of a streamed chunk that alh reads, as vLLM, SGLang, TensorRT-LLM and llama.cpp send them."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_COUNT = 2**40
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]


class _Part(Struct, gc=False):
    """Chunks hold no cycles, so the garbage collector need not track them."""


class VllmCounts(_Part):
    num_spec_steps: Count
    num_accepted_draft_tokens: Count
    acceptance_histogram: tuple[Count, ...] | None = None


class SglangCounts(_Part):
    spec_verify_ct: Count | None = None
    spec_num_correct_drafts: Count | None = None
    spec_correct_drafts_histogram: tuple[Count, ...] | None = None


class TensorRtCounts(_Part):
    num_spec_steps: Count | None = None
    total_accepted_draft_tokens: Count | None = None
    acceptance_histogram: tuple[Count, ...] | None = None


class LlamaCppTimings(_Part):
    cache_n: int | None = None  # -1 until it is known
    predicted_n: int | None = None
    draft_n: Count | None = None
    draft_n_accepted: Count | None = None


class _VllmMetrics(_Part):
    speculative_decoding: VllmCounts | None = None


class _SglangExtension(_Part):
    spec_tokens_details: SglangCounts | list[SglangCounts] | None = None


class _Delta(_Part):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None


class Choice(_Part):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    stop_reason: object = None  # vLLM's: the stop string or token, which is never the end-of-sequence one
    speculative_decoding: TensorRtCounts | None = None
    avg_decoded_tokens_per_iter: float | None = None


class _PromptDetails(_Part):
    cached_tokens: Count | None = None


class Usage(_Part):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class StreamChunk(_Part, rename={"kind": "object"}):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    metrics: _VllmMetrics | None = None
    sglext: _SglangExtension | None = None
    timings: LlamaCppTimings | None = None
    error: object = None
    kind: object = None
