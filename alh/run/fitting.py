"""Fits a workload to the server that is to take it, and notes what that server will not let alh see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_fields

from msgspec.structs import replace

from alh.launch.server import Server
from alh.load.client import Client, Sink
from alh.load.counts import ChunkEstimator
from alh.load.endings import Endings
from alh.model.records import EventKind
from alh.server.dialects import Dialect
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
DECODE_NODE = (
    "the server reports even a new prompt as cached, as the decode node of a prefill/decode pair does, "
    "so its hits say nothing of a cache; give the prefill node's own --url"
)


@dataclass(frozen=True)
class Fit:
    server: Server
    survey: Survey
    plan: Plan
    tokens_per_word: float
    notices: list[str]

    @property
    def dialect(self) -> Dialect:
        return _dialect(self.server, self.survey)

    @property
    def front_notices(self) -> list[str]:
        """For the commands that take --metrics-url."""
        front, name = self.server.front, self.server.transport.endpoint.name
        if front and self.server.workers:
            return [
                f"{name} is {front.kind}; alh reads the metrics of {len(self.server.workers):,} behind it."
            ]
        return [front.describe(name, "--metrics-url")] if front else []

    def blind_spots(self) -> Iterator[tuple[EventKind, str]]:
        """What the detector must know, lest it take what is hidden for what is absent."""
        found, front = self.survey, self.server.front
        if not found.gives_exact_counts:
            past_front = (
                ", and give its own address as --url, since a front may drop the counts" if front else ""
            )
            yield EventKind.COUNTS_ADVICE, self.dialect.counts_advice + past_front
        if found.hits_new_prompts:
            yield EventKind.HITS_HIDDEN, f"Hits could not be judged: {DECODE_NODE}."
        if found.has_counters:
            return
        remedy = "Give each engine's own address as --url."
        if front:
            remedy = front.describe(self.server.transport.endpoint.name, "--metrics-url")
            yield EventKind.FRONT, remedy
            if not found.reports_cached_tokens:
                yield EventKind.HITS_HIDDEN, f"No response has a count of cached tokens. {remedy}"
        if found.merges_tokens and not found.speculating:
            yield EventKind.COUNTS_HIDDEN, f"The server seems to speculate, and gives no counts. {remedy}"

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
            estimator=ChunkEstimator(found.metrics.draft_tokens, _counts_by_text(self.server, found))
            if estimating
            else None,
            reports_cached_tokens=found.reports_cached_tokens,
            caching=found.caching,
            speculating=found.speculating,
            gives_logprobs=found.gives_logprobs,
            hits_new_prompts=found.hits_new_prompts,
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
    if server.front and not server.front.is_transparent:
        speculating = found.speculating or (
            _counts_by_text(server, found) and found.merges_tokens and not found.has_counters
        )
        found = with_fields(found, version=None, speculating=speculating)  # the version is the front's own
    tokens_per_word = found.tokens_per_word or _USUAL_TOKENS_PER_WORD
    plan, notices = (_replayed if spec.trace else _generated)(server, found, spec, seed, tokens_per_word)
    if (spare := len(server.replicas) - len(plan.type_names)) > 0:
        notices.append(
            f"There are fewer prompt types than replicas, so {spare:,} of these get traffic but no sentinels."
        )
    return Fit(server, found, plan, tokens_per_word, notices + _notices(server, found))


def _generated(
    server: Server, found: Survey, spec: Spec, seed: int, tokens_per_word: float
) -> tuple[Plan, list[str]]:
    spec, scaled = fit_to_context(spec, server.model.max_model_len, tokens_per_word)
    caches = found.caches * len(server.replicas)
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


def _dialect(server: Server, found: Survey) -> Dialect:
    """A front may say anything of its models, so the metrics come first."""
    return found.metrics.dialect or server.model.dialect


def _counts_by_text(server: Server, found: Survey) -> bool:
    return bool(server.front and server.front.keeps_chunks and not found.counts_chunk_tokens)


def _honours_ignore_eos(server: Server, found: Survey) -> bool:
    """From an engine that is known to, an early end is a fault even in the first answer."""
    return server.model.has_known_engine or not found.overlooks_ignore_eos


def _notices(server: Server, found: Survey) -> list[str]:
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
            f"{_dialect(server, found).cached_tokens_advice}."
        )
    # Of several workers, the monitor names each that cannot be read.
    endpoint = server.transport.endpoint
    problem = None if server.front and not server.workers else found.metrics.scrapes[0].error
    if problem and len(server.workers or server.replicas) == 1:
        notices.append(
            f"{endpoint.metrics_url} could not be read ({problem}); {server.model.dialect.metrics_advice}. "
            "Behind a load balancer, soak and probe take a worker's as --metrics-url."
        )
    return notices
