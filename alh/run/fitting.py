"""Fits a workload to the server that is to take it, and notes what that server will not let alh see."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from alh.launch.server import Server
from alh.load.client import Client, Sink
from alh.load.counts import ChunkEstimator
from alh.load.endings import Endings
from alh.server.dialects.vllm_bugs import known_bug_notes
from alh.server.survey import Survey, survey_replicas
from alh.workload.conversations import crowding_notices, spacing_notices
from alh.workload.generated import GeneratedPlan
from alh.workload.plan import Plan
from alh.workload.sizing import fit_to_cache, fit_to_context, sample_text
from alh.workload.spec import Spec, is_canary
from alh.workload.traces.room import Room

_USUAL_TOKENS_PER_WORD = 1.3
_USUAL_CONTEXT_TOKENS = 32_768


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
            speculating=found.speculating,
            gives_logprobs=found.gives_logprobs,
            body=found.body,
            endings=Endings(self.server.model.max_model_len)
            if _honours_ignore_eos(self.server, found)
            else None,
            replicas=self.server.replicas,
            workers=self.server.workers,
            type_shares=dict(zip(self.plan.type_names, self.plan.type_shares, strict=True)),
        )


async def fit_workload(server: Server, spec: Spec, seed: int) -> Fit:
    if spec.holds_users_text():
        server.withhold_messages()
    if spec.content == "auto":
        spec = replace(spec, content="canary" if is_canary(server.model.id) else "prose")
    sample = sample_text(spec.content, server.model.max_model_len)
    found = await survey_replicas(server.replicas, server.model.id, spec.api, sample, spec.extra_body.all)
    tokens_per_word = found.tokens_per_word or _USUAL_TOKENS_PER_WORD
    plan, notices = (_replayed if spec.trace else _generated)(server, found, spec, seed, tokens_per_word)
    if (spare := len(server.replicas) - len(plan.type_names)) > 0:
        notices.append(
            f"There are fewer prompt types than replicas, so {spare:,} of these get traffic but no sentinels."
        )
    return Fit(server, found, plan, tokens_per_word, notices + _blind_spots(server, found))


def _generated(
    server: Server, found: Survey, spec: Spec, seed: int, tokens_per_word: float
) -> tuple[Plan, list[str]]:
    spec, scaled = fit_to_context(spec, server.model.max_model_len, tokens_per_word)
    caches = len(found.metrics.scrapes) * len(server.replicas)  # each data-parallel engine has its own
    spec, notices = fit_to_cache(spec, (found.cache_tokens or 0) * caches)
    notices = ([scaled] if scaled else []) + notices + spacing_notices(spec)
    notices += crowding_notices(spec, found.cache_tokens)
    if spec.content == "canary" and not spec.keeps_answers:
        notices.append("Traffic's answers are not checked, since `sampling` or `extra_body` can change them.")
    least_cache_tokens = server.model.max_model_len or _USUAL_CONTEXT_TOKENS
    return GeneratedPlan(spec, seed, tokens_per_word, found.cache_tokens, least_cache_tokens), notices


def _replayed(
    server: Server, found: Survey, spec: Spec, seed: int, tokens_per_word: float
) -> tuple[Plan, list[str]]:
    from alh.workload.traces.plan import TracePlan  # slow to import, and most runs do without

    room = Room(tokens_per_word, server.model.max_model_len, found.cache_tokens, found.block_tokens)
    plan = TracePlan(spec, seed, room)
    return plan, plan.notices


def _honours_ignore_eos(server: Server, found: Survey) -> bool:
    """From an engine that is known to, an early end is a fault even in the first answer."""
    return server.model.has_known_engine or not found.overlooks_ignore_eos


def _blind_spots(server: Server, found: Survey) -> list[str]:
    notices = list(found.notices)
    if not _honours_ignore_eos(server, found):
        notices.append(
            "The server overlooks `ignore_eos`, so its answers may be shorter than the workload asks."
        )
    if found.tokens_per_word is None:
        notices.append(
            f"The server does not count prompt tokens, so prompts assume {_USUAL_TOKENS_PER_WORD} for each word."
        )
    if not found.caching:
        notices.append("Prefix caching is switched off on this server, so no hit is expected.")
    elif not found.reports_cached_tokens:
        notices.append(
            "A repeated prompt came back with no count of cached tokens. To have hit rates by type, "
            f"{server.model.dialect.cached_tokens_advice}."
        )
    # Of several workers, the monitor names each that cannot be read.
    if (problem := found.metrics.scrapes[0].error) and len(server.workers or server.replicas) == 1:
        notices.append(
            f"{server.transport.endpoint.metrics_url} could not be read ({problem}). It is on the workers, "
            "not on a load balancer; soak and probe take a worker's as --metrics-url."
        )
    return notices
