"""The server under test: opens it, learns what it takes, plays cases at it, and restarts it where alh launched it."""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from operator import eq
from pathlib import Path
from random import Random

from msgspec.structs import replace as replace_fields

from alh.canary.oracle import allowed_steps
from alh.errors import UsageError
from alh.fuzz.cases import Case, Subject, request_of
from alh.fuzz.oracles import HIT_BLOCKS, Json, Reply, Violation
from alh.fuzz.player import Address, Player
from alh.fuzz.prompts import Text
from alh.fuzz.schedules import LONGEST_OUTPUT
from alh.launch.server import open_server
from alh.launch.target import Target
from alh.model.policy import Policy
from alh.run.fitting import Fit, fit_workload
from alh.workload.spec import default_workload, is_canary, load_spec

_LONGEST_WORDS = 2400  # the canary was trained on little more
_LEAST_WORDS = 100
_USUAL_CONTEXT_TOKENS = 4096
_LIST_TOKENS_PER_WORD = 2.5  # at most: random words take more tokens than prose
_OPENING_REQUESTS, _LEAST_EXACT = 8, 6  # another drafter meets the count of so long an answer one time in six
_OPENING_OUTPUT = 80
_CHUNK_FLAG = re.compile(r"--(?:max.num.batched.tokens|long.prefill.token.threshold)[ =](\d+)\b")


@dataclass
class Bench:
    target: Target
    folder: Path
    say: Callable[[str], None]
    stack: AsyncExitStack
    fit: Fit = field(init=False)
    subject: Subject = field(init=False)
    facts: Json = field(init=False)  # what the player needs to know of the server
    patches: tuple[str, ...] = ()
    notices: list[str] = field(default_factory=list)
    inapplicable: dict[str, str] = field(default_factory=dict)  # why, by oracle
    # Prompts that the model itself gets wrong; their text and steps are not judged again.
    doubted: set[Text] = field(default_factory=set)

    async def start(self) -> None:
        """Ends the engine that was launched before, if any."""
        await self.stack.aclose()
        spec = load_spec(default_workload(self.target.model))
        spec = replace_fields(spec, engine=replace_fields(spec.engine, max_sequences=None))
        server = await self.stack.enter_async_context(open_server(self.target, spec, self.folder, self.say))
        self.patches, self.notices = server.plugin.confirm() if server.plugin else ((), [])
        self.fit = await fit_workload(server, load_spec(default_workload(server.model.id)), 0)

    async def learn(self) -> None:
        """By a few requests, one at a time, with a prefix that no server has seen."""
        survey, server = self.fit.survey, self.fit.server
        self.subject = self._subject()
        self.facts = {"model": server.model.id, "stall_s": Policy().stall_s, "takes_salts": False}
        self.facts["cache_tokens"] = survey.cache_tokens or server.model.max_model_len or 0
        rng, block = Random(), self.subject.block_tokens
        prefix = self.subject.prefix(
            rng.getrandbits(32), min((HIT_BLOCKS + 1) * block, self.subject.longest_words // 2)
        )
        tail_words = min(2 * block, self.subject.longest_words // 2)
        cases = [Case(prefix.write(rng, tail_words + at), _OPENING_OUTPUT) for at in range(_OPENING_REQUESTS)]
        await self.play(player := self.player(is_fresh=False), cases)
        replies = list(player.replies)
        if replies and not self.subject.is_canary and (tokens := replies[0].usage.get("prompt_tokens")):
            self.subject = replace(self.subject, tokens_per_word=tokens / len(cases[0].text.prompt))
        self._learn_drafter(cases, replies)
        self._learn_cache(replies)
        if survey.metrics.scrapes[0].kv_cache_usage is None:
            self.inapplicable["blocks"] = "/metrics does not give the KV cache's usage"
        if not self.subject.counts_usage:
            self.inapplicable["usage"] = "the server does not count tokens"

    def _learn_drafter(self, cases: Sequence[Case], replies: Sequence[Reply]) -> None:
        reported = next((n for reply in replies if (n := reply.speculation.get("num_spec_tokens"))), None)
        draft_tokens = reported or self.fit.survey.metrics.draft_tokens
        if not (self.subject.is_canary and draft_tokens):
            self.inapplicable["steps"] = (
                "it needs the canary, and a server that says how many tokens it drafts"
            )
            return
        allowed = (allowed_steps(case.text.answer[:_OPENING_OUTPUT], draft_tokens) for case in cases)
        taken = (reply.speculation.get("num_spec_steps", reply.text_chunks - 1) for reply in replies)
        if sum(map(eq, allowed, taken)) >= _LEAST_EXACT:
            self.subject = replace(self.subject, draft_tokens=draft_tokens, counts_steps=bool(reported))
        elif not reported:
            self.inapplicable["steps"] = (
                "there are no exact counts, and chunks do not match the canary's steps"
            )
        else:
            self.inapplicable["steps"] = "the drafter is not the canary's, or was never sound"

    def _learn_cache(self, replies: Sequence[Reply]) -> None:
        survey, server, block = self.fit.survey, self.fit.server, self.subject.block_tokens
        has_one_cache = len(survey.metrics.scrapes) == 1 and not self.target.metrics_urls
        if not (survey.caching and survey.block_tokens and survey.cache_tokens and has_one_cache):
            self.inapplicable["hits"] = "it needs one prefix cache, whose size and blocks are in /metrics"
        elif not survey.reports_cached_tokens and survey.metrics.scrapes[0].cache_hit_tokens != 0:
            self.inapplicable["hits"] = (
                f"responses have no count of them; {server.model.dialect.cached_tokens_advice}"
            )
        else:
            hits = [bool(reply.cached_tokens) for reply in replies[1:]]
            # A hybrid model keeps a shared prefix only once it has seen it shared.
            keeps_prefixes = all(hits) or not any(hits)
            self.facts["cache"] = {
                "block_tokens": block,
                "tokens": survey.cache_tokens,
                "keeps_prefixes": keeps_prefixes,
            }

    def player(self, is_fresh: bool) -> Player:
        endpoint, tls = self.fit.server.transport.endpoint, self.target.access.tls()
        address, metrics = (
            Address(url, endpoint.headers_for(url), tls) for url in (endpoint.url, endpoint.metrics_url)
        )
        return Player(address, self.facts, is_fresh=is_fresh and self.facts["takes_salts"], metrics=metrics)

    def requests(self, cases: Sequence[Case], only: Text | None = None) -> list[Json]:
        """With `only`, no other prompt's answer is judged."""
        return [
            request_of(case, self.subject, case.text == only if only else case.text not in self.doubted)
            for case in cases
        ]

    async def play(
        self, player: Player, cases: Sequence[Case], wanted: str | None = None, only: Text | None = None
    ) -> list[Violation]:
        try:
            violations = await asyncio.to_thread(player.play, self.requests(cases, only), wanted)
        except asyncio.CancelledError:
            player.stop()
            raise
        printable = self.fit.server.transport.endpoint.printable
        return [
            replace(found, got=printable(found.got)) if found.oracle != "text" else found
            for found in violations
        ]

    def _subject(self) -> Subject:
        survey, server = self.fit.survey, self.fit.server
        knows_answers = is_canary(server.model.id)
        room_tokens = server.model.max_model_len or _USUAL_CONTEXT_TOKENS
        # Several choices, and each kind of layer in a hybrid model, must fit in the cache together.
        room_tokens = min(room_tokens, (survey.cache_tokens or 2 * room_tokens) // 2) - LONGEST_OUTPUT
        words = int(room_tokens if knows_answers else room_tokens / _LIST_TOKENS_PER_WORD) - 40
        if words < _LEAST_WORDS:
            raise UsageError(
                "the server's context or KV cache is too small to fuzz; give it 1,200 tokens or more"
            )
        block_tokens = survey.block_tokens or Subject.block_tokens
        given = tuple(map(int, _CHUNK_FLAG.findall(" ".join(self.target.engine_args))))
        return Subject(
            model=server.model.id,
            is_canary=knows_answers,
            longest_words=min(
                words, _LONGEST_WORDS if knows_answers else max(_LONGEST_WORDS, 16 * block_tokens)
            ),
            block_tokens=block_tokens,
            chunk_tokens=(*given, *(2 * tokens for tokens in given)) or Subject.chunk_tokens,
            cache_tokens=survey.cache_tokens,
            counts_usage=survey.tokens_per_word is not None,
            adapters=self._adapters(),
            reset_route=server.model.dialect.reset_route(has_external_tier=False) or "",
            body=survey.body,
        )

    def _adapters(self) -> tuple[str, ...]:
        server = self.fit.server
        endpoint = server.transport.endpoint
        page = Address(endpoint.url, endpoint.headers_for(endpoint.url), self.target.access.tls()).fetch(
            "/v1/models"
        )
        with suppress(ValueError, KeyError, TypeError):
            return tuple(
                card["id"] for card in json.loads(page or "")["data"] if card.get("parent") == server.model.id
            )
        return ()
