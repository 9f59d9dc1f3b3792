"""Sends the plan's prompts and turns each answer into a record."""

import secrets
import zlib
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from alh.load.counts import ChunkEstimator, exact_counts
from alh.load.transport import Request, Response, Transport
from alh.records import Record, RequestRecord, Role
from alh.workload.prompt import Prompt

Sink = Callable[[Record], None]


class Client:
    def __init__(
        self,
        transport: Transport,
        sink: Sink,
        *,
        model: str,
        api: str,
        timeout_s: float,
        estimator: ChunkEstimator | None,
        reports_cached_tokens: bool,
        caching: bool,
    ) -> None:
        self.transport = transport
        self.clock = transport.clock
        self.estimator = estimator
        self.computed_tokens: Counter[Role] = Counter()  # prompt tokens that missed the cache, and output
        self.unsent = 0
        self.engine_started_at: float | None = None
        self._sink = sink
        self._model = model
        self._api = api
        self._timeout_s = timeout_s
        self._reports_cached_tokens = reports_cached_tokens
        self._caching = caching

    async def send(
        self,
        prompt: Prompt,
        role: Role,
        *,
        due_at: float | None = None,
        sweep: int | None = None,
        cache_salt: str | None = None,
        rank: int | None = None,
    ) -> RequestRecord:
        request = Request(
            self._model,
            prompt.api or self._api,
            prompt,
            usage_per_chunk=self.estimator is not None,
            cache_salt=cache_salt,
            rank=rank,
            # The plugin's request log reads the role and the type from this.
            request_id=f"alh.{role}.{prompt.prompt_type.encode().hex()}.{secrets.token_hex(8)}",
        )
        response = await self.transport.send(request, self._timeout_s)
        record = RequestRecord(
            timestamp=response.sent_at,
            due_at=due_at,
            role=role,
            prompt_type=prompt.prompt_type,
            prompt_id=prompt.prompt_id,
            sweep=sweep,
            latency_s=response.ended_at - response.sent_at,
            engine_started_at=self.engine_started_at,
            error=response.error,
        )
        if response.error is None:
            record = self._with_answer(record, prompt, response)
            self.computed_tokens[role] += computed_tokens(record)
        # Nothing is awaited after `ended_at`, so records reach the sink in the order of their `observed_at`.
        self._sink(record)
        return record

    def _with_answer(self, record: RequestRecord, prompt: Prompt, response: Response) -> RequestRecord:
        completion = response.completion
        counts = self.estimator.estimate(completion) if self.estimator else exact_counts(completion)
        # Older releases send null for a miss, which means zero only on a server that is known to report hits.
        self._reports_cached_tokens |= completion.cached_tokens is not None
        prompt_tokens, text = completion.prompt_tokens, completion.text
        # With caching switched off on purpose, nothing was cacheable.
        cacheable_share = prompt.cacheable_share if self._caching else 0.0
        return replace(
            record,
            prompt_tokens=prompt_tokens,
            cached_tokens=(completion.cached_tokens or 0) if self._reports_cached_tokens else None,
            cacheable_tokens=None if prompt_tokens is None else round(prompt_tokens * cacheable_share),
            output_tokens=completion.output_tokens,
            spec_steps=counts.steps,
            accepted_tokens=counts.accepted,
            counts_estimated=counts.estimated,
            acceptance_histogram=counts.histogram,
            ttft_s=None if response.first_token_at is None else response.first_token_at - response.sent_at,
            text_crc=zlib.crc32(text.encode()),
            answer_correct=prompt.is_answered_by(text),
        )


def new_salt() -> str:
    # Unseeded: a salt that an earlier run used on this server would not be fresh.
    return secrets.token_hex(16)


def computed_tokens(record: RequestRecord) -> int:
    """What the request cost the server. Where hits are not reported, the cache is taken to have worked."""
    cached = record.cacheable_tokens if record.cached_tokens is None else record.cached_tokens
    return (record.prompt_tokens or 0) - (cached or 0) + (record.output_tokens or 0)
