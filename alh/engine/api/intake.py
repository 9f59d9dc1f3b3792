"""Turns request bodies into the engine's requests, and refuses those that it could not serve."""

import secrets
from dataclasses import dataclass

from alh.engine.api.bodies import MAX_CHOICES, ChatBody, CompletionBody, TokenizeBody
from alh.engine.api.errors import ApiError
from alh.engine.api.text import Vocabulary
from alh.engine.request import Request, Sampling

_GREEDY_BELOW = 1e-5  # vLLM's threshold
_MAX_CHARACTERS_PER_TOKEN = 64  # a text longer than this allows is refused without tokenizing it


@dataclass(frozen=True)
class Intake:
    model_name: str
    vocabulary: Vocabulary
    vocab_size: int
    max_model_len: int
    eos_tokens: frozenset[int]

    def completion(self, body: CompletionBody) -> list[Request]:
        self._check_model(body.model)
        prompts = _split_prompts(body.prompt)
        if len(prompts) * (body.n or 1) > MAX_CHOICES:
            raise ApiError(f"One request may ask for at most {MAX_CHOICES} completions.", "prompt")
        requests = []
        for prompt in prompts:
            tokens = self._encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
            requests += self._requests(body, tokens, body.max_tokens)
        return requests

    def chat(self, body: ChatBody) -> list[Request]:
        self._check_model(body.model)
        text = self.vocabulary.render_chat(body.messages, body.add_generation_prompt)
        # The template writes the special tokens itself.
        return self._requests(body, self._encode(text, False), body.max_completion_tokens or body.max_tokens)

    def tokenize(self, body: TokenizeBody) -> list[int]:
        self._check_model(body.model)
        if body.messages is not None:
            text = self.vocabulary.render_chat(body.messages, body.add_generation_prompt)
            return self.vocabulary.encode(text, False)
        if body.prompt is None:
            raise ApiError("Give `prompt` or `messages`.", "prompt")
        return self.vocabulary.encode(body.prompt, body.add_special_tokens)

    def _check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise ApiError(
                f"The model `{name}` does not exist. This server has `{self.model_name}`.", "model", 404
            )

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self.max_model_len * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        return self.vocabulary.encode(text, add_special_tokens) if text else []

    def _too_long(self, size: str) -> ApiError:
        # Clients recognise this error by OpenAI's phrase "maximum context length".
        return ApiError(
            f"This model's maximum context length is {self.max_model_len} tokens, "
            f"and a prompt of {size} leaves no room for output.",
            "input_tokens",
        )

    def _requests(
        self, body: CompletionBody | ChatBody, prompt: list[int], max_tokens: int | None
    ) -> list[Request]:
        if not prompt:
            raise ApiError("The prompt is empty.", "prompt")
        if len(prompt) >= self.max_model_len:
            raise self._too_long(f"{len(prompt)} tokens")
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.vocab_size:
                raise ApiError(f"Token id {token} is out of vocabulary")
        temperature = 1.0 if body.temperature is None else body.temperature
        seed = secrets.randbits(64) if body.seed is None else body.seed
        return [
            Request(
                tokens=list(prompt),
                max_tokens=max_tokens or self.max_model_len,
                sampling=Sampling(
                    temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
                    top_k=max(0, body.top_k or 0),
                    top_p=body.top_p or 1.0,
                    seed=seed + choice,
                    top_logprobs=body.top_count,
                ),
                stop_tokens=frozenset(
                    [*(body.stop_token_ids or []), *([] if body.ignore_eos else self.eos_tokens)]
                ),
                cache_salt=body.cache_salt,
            )
            for choice in range(body.n or 1)
        ]


def _split_prompts(prompt: str | list[int | str | list[int]]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    several = [item for item in prompt if not isinstance(item, int)]
    if not several:
        return [[item for item in prompt if isinstance(item, int)]]
    if len(several) < len(prompt):
        raise ApiError("`prompt` mixes token ids with whole prompts.", "prompt")
    return several
