"""Fits a workload to the server that is to take it, and notes what that server will not let alh see."""

from collections.abc import Sequence
from dataclasses import dataclass

from alh.known_bugs import known_bug_notes
from alh.launch.server import Server
from alh.load.client import Client, Sink
from alh.load.counts import ChunkEstimator
from alh.load.survey import Survey, survey
from alh.workload.generated import GeneratedPlan
from alh.workload.plan import Plan
from alh.workload.sizing import fit_to_context, sample_text
from alh.workload.spec import Spec

_USUAL_TOKENS_PER_WORD = 1.3


@dataclass(frozen=True)
class Fit:
    server: Server
    survey: Survey
    plan: Plan
    tokens_per_word: float
    notices: list[str]

    def known_bugs(self, active_patches: Sequence[str] = ()) -> list[str]:
        found = self.survey
        return known_bug_notes(found.version, found.metrics.cache_config, found.speculating, active_patches)

    def client(self, sink: Sink) -> Client:
        found = self.survey
        estimating = found.speculating and not found.gives_exact_counts
        return Client(
            self.server.transport,
            sink,
            model=self.server.model.id,
            api=self.plan.spec.api,
            timeout_s=self.plan.spec.arrivals.timeout_s,
            estimator=ChunkEstimator(found.metrics.draft_tokens) if estimating else None,
            reports_cached_tokens=found.reports_cached_tokens,
            caching=found.caching,
        )


async def fit_workload(server: Server, spec: Spec, seed: int) -> Fit:
    context_tokens = server.model.max_model_len
    found = await survey(
        server.transport, server.model.id, spec.api, sample_text(spec.content, context_tokens)
    )
    tokens_per_word = found.tokens_per_word or _USUAL_TOKENS_PER_WORD
    spec, scaled = fit_to_context(spec, context_tokens, tokens_per_word)
    notices = [scaled] if scaled else []
    return Fit(
        server,
        found,
        GeneratedPlan(spec, seed, tokens_per_word),
        tokens_per_word,
        notices + _blind_spots(server, found),
    )


def _blind_spots(server: Server, found: Survey) -> list[str]:
    notices = []
    if found.tokens_per_word is None:
        notices.append(
            f"The server does not count prompt tokens, so prompts assume {_USUAL_TOKENS_PER_WORD} for each word."
        )
    if not found.caching:
        notices.append("Prefix caching is switched off on this server, so no hit is expected.")
    elif not found.reports_cached_tokens:
        notices.append(
            "A repeated prompt came back with no count of cached tokens. To have hit rates by type, start vLLM "
            "with --enable-prompt-tokens-details."
        )
    if problem := found.metrics.scrapes[0].error:
        notices.append(
            f"{server.transport.endpoint.metrics_url} could not be read ({problem}). It is on the workers, "
            "not on a load balancer; soak and probe take a worker's as --metrics-url."
        )
    return notices
