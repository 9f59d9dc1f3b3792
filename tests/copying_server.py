"""A scripted server whose model copies from its prompt, a word to a token. Subclasses say what goes wrong."""

import asyncio
import zlib
from dataclasses import dataclass, field
from random import Random

from aiohttp import web

from tests.fake_server import event


@dataclass
class Call:
    body: dict
    words: list
    is_hit: bool
    neighbours: list  # the calls in flight beside it, so far


@dataclass
class Copier:
    """Its `answer` is for `FakeServer`."""

    copies: bool = True  # if not, it writes words that only the prompt's hash decides
    gives_logprobs: bool = False
    block_words: int = 16
    hang_ups: int = 0
    running: list = field(default_factory=list)
    seen: set = field(default_factory=set)

    def words(self, call):
        count, cue = call.body["max_tokens"], call.words[-4:]
        start = next((at + 4 for at in range(len(call.words) - 5) if call.words[at : at + 4] == cue), None)
        if self.copies and start is not None:
            return (call.words[start:] * count)[:count]
        rng = Random(zlib.crc32(" ".join(call.words).encode()))
        return [f"w{rng.randrange(10**6)}" for _ in range(count)]

    async def answer(self, request, body):
        words = str(body.get("prompt") or body["messages"][0]["content"]).split()
        block = (body.get("cache_salt"), *words[: self.block_words])
        call = Call(body, words, len(words) > 2 * self.block_words and block in self.seen, list(self.running))
        self.seen.add(block)
        for other in self.running:
            other.neighbours.append(call)
        self.running.append(call)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            if ".cancelled." in request.headers.get("X-Request-Id", ""):
                await response.write(event(choices=[{"text": " a"}]))
                await asyncio.Future()  # until the client hangs up
            for _ in range(20):  # turns of the loop, in which others can join it
                await asyncio.sleep(0)
            await response.write(b"".join(self._events(call)))
        except (asyncio.CancelledError, ConnectionError):
            self.hang_ups += 1
            raise
        finally:
            self.running = [other for other in self.running if other is not call]
        return response

    def _events(self, call):
        tokens = [f" {word}" for word in self.words(call)]
        for at, token in enumerate(tokens, 1):
            choice = {"text": token, "finish_reason": "length" if at == len(tokens) else None}
            if self.gives_logprobs and call.body.get("logprobs"):
                top = {token: -0.1, " other": -4.0}
                choice["logprobs"] = {"tokens": [token], "token_logprobs": [-0.1], "top_logprobs": [top]}
            yield event(choices=[choice])
        usage = {"prompt_tokens": len(call.words), "completion_tokens": len(tokens)}
        cached = call.is_hit * (len(call.words) // self.block_words * self.block_words)
        yield event(choices=[], usage=usage | {"prompt_tokens_details": {"cached_tokens": cached}})
        yield b"data: [DONE]\n\n"


def spoiling(is_spoiled, **settings):
    """A `Copier` whose answers come backwards where `is_spoiled(copier, call)`."""

    class Spoiled(Copier):
        def words(self, call):
            return super().words(call)[:: -1 if is_spoiled(self, call) else 1]

    return Spoiled(**settings)
