"""Sends one streamed request and reads the answer. A failure is a result, never an exception."""

from dataclasses import dataclass

import aiohttp
import msgspec

from alh.load.clock import Clock
from alh.load.completion import Completion, error_message
from alh.load.endpoint import Endpoint, describe_failure, read_at_most
from alh.load.sse import EventSplitter, StreamError
from alh.workload.prompt import Prompt

_ERROR_BODY_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class Request:
    model: str
    api: str
    prompt: Prompt
    usage_per_chunk: bool = False
    cache_salt: str | None = None
    request_id: str | None = None
    rank: int | None = None  # pins it to one of vLLM's data-parallel engines

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.api == "chat" else "/v1/completions"

    def headers(self) -> dict[str, str]:
        headers = {"X-Request-Id": self.request_id, "X-data-parallel-rank": self.rank}
        return {name: str(value) for name, value in headers.items() if value is not None}

    def body(self) -> bytes:
        stream_options = {"include_usage": True}
        if self.usage_per_chunk:
            stream_options["continuous_usage_stats"] = True
        body: dict[str, object] = {
            "model": self.model,
            "max_tokens": self.prompt.max_tokens,
            "temperature": self.prompt.temperature,
            "ignore_eos": True,
            "stream": True,
            "stream_options": stream_options,
        }
        if self.api == "chat":
            body["messages"] = [
                {"role": role, "content": text}
                for role, text in (("system", self.prompt.system), ("user", self.prompt.text))
                if text is not None
            ]
        else:
            body["prompt"] = self.prompt.token_ids or self.prompt.text
        if self.cache_salt:
            body["cache_salt"] = self.cache_salt
        return msgspec.json.encode(body)


@dataclass(frozen=True, slots=True)
class Response:
    completion: Completion
    status: int | None  # None when there was no HTTP answer
    error: str | None
    sent_at: float
    first_token_at: float | None
    ended_at: float


class Transport:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint, clock: Clock) -> None:
        self.session = session
        self.endpoint = endpoint
        self.clock = clock
        self.in_flight = 0
        self._headers = {"Content-Type": "application/json", **endpoint.headers_for(endpoint.url)}
        self._last_progress_at = clock.now()

    @property
    def silent_s(self) -> float:
        """How long requests have been waiting with no token for any of them."""
        return self.clock.now() - self._last_progress_at if self.in_flight else 0.0

    async def send(self, request: Request, timeout_s: float) -> Response:
        """Fails after `timeout_s` in which nothing arrives."""
        body = request.body()
        headers = self._headers | request.headers()
        completion, splitter = Completion(), EventSplitter()
        status = error = first_token_at = None
        sent_at = self.clock.now()
        if not self.in_flight:
            self._last_progress_at = sent_at
        self.in_flight += 1
        timeout = aiohttp.ClientTimeout(total=None, connect=timeout_s, sock_read=timeout_s)
        try:
            async with self.session.post(
                self.endpoint.url + request.path,
                data=body,
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                status = response.status
                if status != 200:
                    raise StreamError(
                        f"HTTP {status}: {error_message(await read_at_most(response, _ERROR_BODY_BYTES))}"
                    )
                async for piece in response.content.iter_any():
                    if sum(map(completion.add, splitter.feed(piece))):
                        self._last_progress_at = self.clock.now()
                        first_token_at = first_token_at or self._last_progress_at
            for data in splitter.close():
                completion.add(data)
            completion.require_finished()
        except (StreamError, aiohttp.ClientError, OSError) as failure:
            error = self.endpoint.printable(describe_failure(failure))
        finally:
            self.in_flight -= 1
        return Response(completion, status, error, sent_at, first_token_at, self.clock.now())
