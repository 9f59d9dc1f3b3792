"""Words the engine's progress as vLLM would: a chunk for each step, or one body at the end."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from alh import __version__
from alh.engine.api.bodies import ChatBody, Generation, StreamOptions
from alh.engine.api.intake import Intake
from alh.engine.api.logprobs import WordedToken, for_chat, for_completion
from alh.engine.api.text import TextStream
from alh.engine.request import Progress, Request

VERSION = f"alh-{__version__}"

Json = dict[str, object]


@dataclass
class Choice:
    index: int
    prompt: list[int]
    stream: TextStream
    tokens: list[int] = field(default_factory=list)
    logprobs: list[WordedToken] = field(default_factory=list)  # of `tokens`, where they were asked for
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class Reply:
    def __init__(
        self,
        request_id: str,
        body: Generation,
        requests: Sequence[Request],
        intake: Intake,
        draft_tokens: int,
    ) -> None:
        self.choices = {
            request: Choice(
                index,
                list(request.tokens),
                TextStream(intake.vocabulary, request.tokens, body.stop_texts, body.skip_special_tokens),
            )
            for index, request in enumerate(requests)
        }
        self._body = body
        self._chat = isinstance(body, ChatBody)
        self._options = body.stream_options or StreamOptions()
        self._draft_tokens = draft_tokens
        self._eos_tokens = intake.eos_tokens
        self._vocabulary = intake.vocabulary
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}",
            "object": chat_kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": intake.model_name,
        }

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices.values())

    def opening_chunks(self) -> list[Json]:
        if not self._chat:
            return []
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            self._chunk(choice, {"index": choice.index, **opening})
            | {"prompt_token_ids": self._ids(choice.prompt)}
            for choice in self.choices.values()
        ]

    def add(self, progress: Progress) -> Json:
        """Take a step's tokens, and give the chunk that streams them."""
        choice = self.choices[progress.request]
        before = len(choice.tokens)
        choice.finish_reason = progress.finish_reason
        for token in progress.tokens:
            choice.tokens.append(token)
            if token in progress.request.stop_tokens:
                choice.stop_reason = None if token in self._eos_tokens else token
                break
            choice.stream.add(token)
            if choice.stream.stopped_by:
                choice.finish_reason, choice.stop_reason = "stop", choice.stream.stopped_by
                break
        for token, logprobs in zip(choice.tokens[before:], progress.logprobs, strict=False):
            choice.logprobs.append(WordedToken.of(token, logprobs, self._vocabulary))
        text = choice.stream.take(last=choice.finish_reason is not None)
        choice.pieces.append(text)
        if self._chat:
            content: Json = {"delta": {"content": text}}
        else:
            content = {"text": text, "prompt_token_ids": None if before else self._ids(choice.prompt)}
        return self._chunk(choice, self._choice(choice, content, before))

    def closing_chunks(self) -> list[Json]:
        return [self._head | {"choices": []} | self._totals()] if self._options.include_usage else []

    def whole(self) -> Json:
        choices = []
        for choice in self.choices.values():
            text, prompt = "".join(choice.pieces), {"prompt_token_ids": self._ids(choice.prompt)}
            content: Json = (
                {"message": {"role": "assistant", "content": text}}
                if self._chat
                else {"text": text, **prompt}
            )
            choices.append(self._choice(choice, content, 0))
        return self._head | {"choices": choices} | self._totals() | (prompt if self._chat else {})

    def _ids(self, tokens: list[int]) -> list[int] | None:
        return tokens if self._body.return_token_ids else None

    def _choice(self, choice: Choice, content: Json, start: int) -> Json:
        """Of the tokens from `start` on."""
        return {
            "index": choice.index,
            **content,
            "logprobs": self._logprobs(choice, start),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": self._ids(choice.tokens[start:]),
        }

    def _logprobs(self, choice: Choice, start: int) -> Json | None:
        if not (tokens := choice.logprobs[start:]):
            return None
        if self._chat:
            return for_chat(tokens)
        return for_completion(tokens, offset=sum(len(token.text) for token in choice.logprobs[:start]))

    def _chunk(self, choice: Choice, content: Json) -> Json:
        chunk = self._head | {"choices": [content]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = _usage(len(choice.prompt), len(choice.tokens))
        return chunk

    def _totals(self) -> Json:
        requests = list(self.choices)
        each_prompt_once = requests[:: self._body.n or 1]
        usage = _usage(
            sum(request.prompt_tokens for request in each_prompt_once),
            sum(len(choice.tokens) for choice in self.choices.values()),
        )
        cached_tokens = sum(request.cached_tokens or 0 for request in each_prompt_once)
        totals: Json = {
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached_tokens}},
            "system_fingerprint": VERSION,
        }
        if self._draft_tokens and len(requests) == 1:
            totals["metrics"] = {"speculative_decoding": _speculation(requests[0], self._draft_tokens)}
        return totals


def _usage(prompt_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "completion_tokens": output_tokens,
    }


def _speculation(request: Request, draft_tokens: int) -> Json:
    accepted, drafted = request.accepted_per_step, request.drafted_per_step
    summary: Json = {
        "mean_acceptance_length": 1 + sum(accepted) / max(1, len(accepted)),
        "draft_acceptance_rate": sum(accepted) / max(1, sum(drafted)),
        "acceptance_histogram": [accepted.count(count) for count in range(draft_tokens + 1)],
        "num_spec_steps": len(accepted),
        "num_accepted_draft_tokens": sum(accepted),
        "num_draft_tokens": sum(drafted),
        "num_spec_tokens": draft_tokens,
    }
    return summary | ({"per_step_accepted": accepted, "per_step_drafted": drafted} if accepted else {})
