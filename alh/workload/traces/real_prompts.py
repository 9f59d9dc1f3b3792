"""Sends a user's own prompts as they are written, where they fit the model's context."""

import math
from collections.abc import Mapping
from functools import partial

from alh.workload.lengths import SHORT_OUTPUT_TOKENS
from alh.workload.prompt import Prompt
from alh.workload.sizing import TEMPLATE_TOKENS
from alh.workload.spec import Spec
from alh.workload.traces.prefixes import Chain
from alh.workload.traces.room import FittedRow, Room
from alh.workload.traces.rows import RealPrompt, Row
from alh.workload.traces.sample import TraceSample

_BYTES_PER_WORD = 5.7  # of the prose whose tokens the server counted
_UNDERESTIMATE = 1.3  # code and other languages take more tokens than that prose
# The fields that shape a prompt. A sentinel keeps these, and none that steers the answer.
_SHAPING = (
    "tools", "documents", "chat_template", "chat_template_kwargs", "add_generation_prompt",
    "continue_final_message", "add_special_tokens", "cache_salt",
)  # fmt: skip


class RealWriter:
    scale = 1.0

    def __init__(self, spec: Spec, default_max_tokens: int, room: Room, sample: TraceSample) -> None:
        self._sample = sample
        self._default_max_tokens = default_max_tokens
        self._context = room.context_tokens or math.inf
        # The canary spells out whatever is not its own language.
        self._tokens_per_byte = 1.0 if spec.content == "canary" else room.tokens_per_word / _BYTES_PER_WORD
        # A real answer ends by itself, and what a model writes after its end says nothing of production.
        self._body = {"ignore_eos": spec.extra_body.all.get("ignore_eos"), **spec.traffic_body}
        self._exact_body = spec.traffic_body  # every request has `ignore_eos`, unless the server refuses it
        self.notices = self._notices()

    def fit(self, row: Row, chain: Chain, name: str, number: int, pass_number: int) -> FittedRow | None:
        assert isinstance(row, RealPrompt)
        if not (max_tokens := self._max_tokens(row, chain)):
            return None
        body = (self._exact_body if row.ignores_eos else self._body) | dict(row.body)
        write = partial(_prompt, row, name, max_tokens, body, 0.0)
        return FittedRow(chain.scaled(self._tokens_per_byte), max_tokens, write)

    def sentinels(self, name: str, count: int) -> list[FittedRow]:
        """The type's first different prompts, taking those that surely fit before any others."""
        fitted_rows: dict[int, FittedRow] = {}
        for row, chain in sorted(
            self._sample.members[name], key=lambda member: not self._is_short(member[1])
        ):
            assert isinstance(row, RealPrompt)
            if len(fitted_rows) < count and self._max_tokens(row, chain):
                body = {field: row.body[field] for field in _SHAPING if field in row.body}
                if "tools" in body:
                    body["tool_choice"] = "none"  # the same prompt, on a server with or without a tool parser
                share = chain.length(self._sample.type_blocks(name, chain)) / chain.size
                write = partial(_prompt, row, name, SHORT_OUTPUT_TOKENS, body, share)
                fitted_rows[chain.keys[-1]] = FittedRow(
                    chain.scaled(self._tokens_per_byte), SHORT_OUTPUT_TOKENS, write
                )
        return list(fitted_rows.values())

    def _is_short(self, chain: Chain) -> bool:
        return 2 * chain.size * self._tokens_per_byte < self._context

    def _max_tokens(self, row: RealPrompt, chain: Chain) -> int:
        """0 for a prompt that is too long. vLLM refuses a request whose prompt and limit exceed the context."""
        tokens = chain.size * self._tokens_per_byte
        if tokens + SHORT_OUTPUT_TOKENS > self._context:
            return 0
        left = max(self._context - _UNDERESTIMATE * tokens - TEMPLATE_TOKENS, SHORT_OUTPUT_TOKENS)
        return int(min(row.max_tokens or self._default_max_tokens, left))

    def _notices(self) -> list[str]:
        limits = [
            (self._max_tokens(row, chain), row.max_tokens or self._default_max_tokens)
            for row, chain in self._sample.rows
            if isinstance(row, RealPrompt)
        ]
        too_long = sum(not limit for limit, _ in limits)
        lowered = sum(0 < limit < wanted for limit, wanted in limits)
        if not (too_long or lowered):
            return []
        return [
            f"To fit the model's context of {self._context:,} tokens, {too_long:,} of the trace's first "
            f"{len(limits):,} requests are left out and {lowered:,} get a lower max_tokens."
        ]


def _prompt(row: RealPrompt, name: str, max_tokens: int, body: Mapping[str, object], share: float) -> Prompt:
    return Prompt(
        prompt_type=name,
        prompt_id=None,
        tail=row.text,
        messages=row.messages,
        api="chat" if row.messages else "completions",
        max_tokens=max_tokens,
        body=body,
        cacheable_share=share,
        users_own=True,
    )
