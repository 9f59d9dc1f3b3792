"""The shape of a dialect. The defaults are vLLM's habits, which most servers copy."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec


class Counts(msgspec.Struct, frozen=True, gc=False):
    steps: int | None = None
    accepted: int | None = None
    histogram: tuple[int, ...] | None = None
    estimated: bool = False
    accepted_by_step: tuple[int, ...] | None = None
    drafted: int | None = None


class ReportedCounts:
    """What an engine says of one request, beyond OpenAI's API."""

    cached_tokens: int | None = None
    speculation: Counts | None = None
    tokens_per_step: float | None = None  # an average, which is 1 with no speculation too
    counts_drafts: bool = False  # it has shown that it would give counts, even if it had none to give

    def add_counts(
        self,
        steps: int | None,
        accepted: int | None,
        histogram: tuple[int, ...] | None,
        by_step: tuple[int, ...] | None = None,
        drafted: int | None = None,
    ) -> None:
        if steps is not None and accepted is not None:
            self.speculation = Counts(
                steps, accepted, histogram or None, accepted_by_step=by_step, drafted=drafted
            )
            self.counts_drafts = True


class _ResetAnswer(msgspec.Struct):
    success: bool = True


class Dialect:
    owner = ""  # `owned_by` in /v1/models, by which it is recognised
    keeps_connections = True
    metrics_advice = "give the engine's own address, and start it without --disable-log-stats"

    metrics_route = "/metrics"
    metric_prefix = ""
    # From a field of `Scrape` to its names, the newest first: some releases export an old and a new one together.
    # A name that starts with "=" is worked out by `tally` or `derive`. A missing metric stays unknown.
    metrics: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    rank_label = "engine"  # tells its data-parallel engines apart, each of which has a cache
    counts_by_rank = True  # otherwise its counters are of all ranks together, and they make one scrape
    cache_size_metric = ""  # the tokens that one rank's cache holds
    always_exports_drafts = True  # so counters at zero do not show that it is set to speculate

    counts_request: ClassVar[Mapping[str, object]] = {}  # fields without which it gives no counts
    counts_marker = b""  # spares `read_counts` the chunks that do not hold this

    reset_advice = "vLLM has that route only with VLLM_SERVER_DEV_MODE=1"
    cached_tokens_advice = "start vLLM with --enable-prompt-tokens-details"
    counts_advice = "start vLLM 0.29 or later with --per-request-spec-decode-metrics summary"
    sequences_flag = "--max-num-seqs"

    def reset_route(self, has_external_tier: bool, requeues: bool = True) -> str | None:
        """A server with any request running refuses a reset, unless that `requeues` them first.

        An external tier would bring the damage back. Without one, some releases fail a reset that names it.
        """
        external = "&reset_external=true" * has_external_tier
        return f"/reset_prefix_cache?reset_running_requests={str(requeues).lower()}{external}"

    def reset_is_refused(self, status: int, body: bytes) -> bool:
        """For now, since blocks are in use. It may raise `msgspec.DecodeError`."""
        if status == 200:  # older releases answer with nothing, whatever happened
            return bool(body) and not msgspec.json.decode(body, type=_ResetAnswer).success
        return status == 500  # while a KV transfer is in flight

    def context_tokens(self, card: Mapping[str, Any]) -> int | None:
        """From a model's entry in /v1/models, where that has no `max_model_len`."""
        return None

    def tally(self, metric: str, labels: Mapping[str, str], value: float) -> Mapping[str, float]:
        """What one sample adds to the names that depend on a label."""
        return {}

    def derive(self, totals: Mapping[str, float]) -> Mapping[str, float]:
        """The names that are worked out from one engine's totals."""
        return {}

    def read_counts(self, event: bytes, reported: ReportedCounts) -> None:
        """Reads the JSON of a chunk at a stream's end. It may raise `msgspec.DecodeError`."""
