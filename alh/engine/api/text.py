"""Text to tokens and back, with a checkpoint's tokenizer and chat template."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from alh.engine.api.bodies import Message
from alh.engine.api.errors import ApiError
from alh.errors import UsageError

_CONTEXT_TOKENS = 4  # how a token reads can depend on those before it, for one in its leading space
_MOST_CHARACTER_BYTES = 4


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        try:
            saved = json.loads((folder / "tokenizer.json").read_bytes())
            # Fine-tuning often leaves these set, and they would silently change every prompt.
            tokenizer: Any = Tokenizer.from_str(json.dumps(saved | {"truncation": None, "padding": None}))
            # From tokenizers 1.0 only a compiled tokenizer encodes; beside vLLM the version may be older.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        settings = _read_settings(folder / "tokenizer_config.json")
        self._template = _load_template(folder, settings)
        self._special_tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        eos = _read_settings(folder / "generation_config.json").get("eos_token_id")
        self.eos_tokens = frozenset([eos] if isinstance(eos, int) else eos or [])

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def render_chat(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        if self._template is None:
            raise ApiError("This model has no chat template; use /v1/completions.", "messages")
        try:
            return self._template.render(
                messages=[{"role": message.role, "content": message.text} for message in messages],
                add_generation_prompt=add_generation_prompt,
                **self._special_tokens,
            )
        except jinja2.TemplateError as error:
            raise ApiError(f"The chat template refused the messages: {error}", "messages") from None


class TextStream:
    """An output's text as it arrives. It holds back half a character, and what may begin a stop text."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stop_texts: Sequence[str],
        skip_special_tokens: bool,
    ) -> None:
        self.stopped_by: str | None = None
        self._decode = partial(vocabulary.decode, skip_special_tokens=skip_special_tokens)
        self._stop_texts = stop_texts
        self._held_characters = max(map(len, stop_texts), default=1) - 1
        self._context = self._last_characters(prompt)
        self._unread: list[int] = []
        self._text = ""

    def add(self, token: int) -> None:
        self._unread.append(token)
        if not (text := self._unread_text()) or text.endswith("\ufffd"):
            return
        self._context, self._unread = self._unread, []
        self._text += text
        if found := [(self._text.find(stop), stop) for stop in self._stop_texts if stop in self._text]:
            start, self.stopped_by = min(found)
            self._text = self._text[:start]

    def take(self, last: bool) -> str:
        if last:
            return self._text + self._unread_text()
        ready = max(0, len(self._text) - self._held_characters)
        text, self._text = self._text[:ready], self._text[ready:]
        return text

    def _last_characters(self, prompt: Sequence[int]) -> list[int]:
        """Whole ones: with byte fallback, half a character garbles every byte token that follows it."""
        tails = [list(prompt[-_CONTEXT_TOKENS - more :]) for more in range(_MOST_CHARACTER_BYTES)]
        return next((tail for tail in tails if not self._decode(tail).startswith("\ufffd")), tails[0])

    def _unread_text(self) -> str:
        return self._decode(self._context + self._unread)[len(self._decode(self._context)) :]


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _load_template(folder: Path, settings: dict[str, Any]) -> jinja2.Template | None:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # The settings and globals that templates written for Transformers count on.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    path = folder / "chat_template.jinja"
    try:
        source = path.read_text("utf-8-sig") if path.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)
        return environment.from_string(source) if source else None
    except (OSError, ValueError, KeyError, TypeError, jinja2.TemplateError) as error:
        raise UsageError(f"cannot use the chat template in {folder}: {error}") from None
