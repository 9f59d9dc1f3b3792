"""Posts JSON to a URL that is a secret."""

import aiohttp
import msgspec

from alh.alerts.failure import TIMEOUT_S, Failure


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        trust_env=True,  # a cluster often reaches Slack only through HTTPS_PROXY
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
        headers={"Content-Type": "application/json"},
    )


async def post_json(session: aiohttp.ClientSession, url: str, body: object) -> Failure | None:
    # A redirect, often to a login page, would turn the POST into a GET that succeeds.
    async with session.post(url, data=msgspec.json.encode(body), allow_redirects=False) as response:
        if 200 <= response.status < 300:
            return None
        return Failure.of_status(response.status, response.headers.get("Retry-After", ""))
