"""The least that an aiohttp client can do: bodies encoded ahead, each event parsed, nothing kept.

python bare.py URL REQUESTS CLIENTS BODY_BYTES
"""

import asyncio
import json
import sys
from collections.abc import Iterator

import aiohttp
import msgspec
import uvloop

_SENTENCE = "The records blame a late frost, although nobody has been able to confirm this. "


async def _client(session: aiohttp.ClientSession, url: str, bodies: Iterator[bytes]) -> None:
    decode = msgspec.json.Decoder().decode
    for body in bodies:
        async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as response:
            for event in (await response.read()).split(b"\n\n"):
                if event.startswith(b"data: {"):
                    decode(event[6:])


async def send(url: str, requests: int, clients: int, body_bytes: int) -> None:
    text = _SENTENCE * (body_bytes // len(_SENTENCE))
    messages = [[{"role": "user", "content": f"{text}Question {index}"}] for index in range(60)]
    encoded = [json.dumps({"messages": m, "max_tokens": 40, "stream": True}).encode() for m in messages]
    bodies = (encoded[number % len(encoded)] for number in range(requests))
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(
            *(_client(session, f"{url}/v1/chat/completions", bodies) for _ in range(clients))
        )


if __name__ == "__main__":
    uvloop.run(send(sys.argv[1], *map(int, sys.argv[2:])))
