"""A server that does not say which engine it is, as a gateway does not. It is asked as vLLM would be."""

from alh.server.dialects.dialect import Dialect


class Unknown(Dialect):
    metrics_advice = "give the engine's own address, with its metrics switched on"
    cached_tokens_advice = (
        "have the engine report them (vLLM: --enable-prompt-tokens-details; SGLang: --enable-cache-report)"
    )
    counts_advice = (
        "reach the engine by its own address, and have it give counts "
        "(vLLM 0.29 or later: --per-request-spec-decode-metrics summary)"
    )
