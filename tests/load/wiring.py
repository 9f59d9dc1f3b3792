"""The path that a soak's requests take, from the user's options on, against scripted servers."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path
from unittest.mock import patch

from alh.launch.server import attach
from alh.launch.target import Target
from alh.model.records import Role
from alh.run.fitting import fit_workload
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from alh.workload.prompt import Prompt
from alh.workload.spec import load_spec
from tests.fake_server import client_of, event, serving, streaming

CAPTURES = Path(__file__).parents[1] / "server" / "captures"
SMALL = Path(__file__).parents[1] / "soak" / "small.yaml"
PROMPT = Prompt("a type", 4, " a b c", 10)
TOKEN = event(choices=[{"text": "word"}])
FINISH = event(choices=[{"text": "", "finish_reason": "length"}])
DONE = b"data: [DONE]\n\n"


def is_traffic(request):
    return ".traffic." in request.headers.get("X-Request-Id", "")


async def record_of(*pieces, then=None, prompt=PROMPT, timeout_s=60):
    """What is recorded of a request that is answered with these bytes."""
    records = []
    async with (
        serving(answer=streaming(*pieces, then=then)) as server,
        client_of(server, records, timeout_s=timeout_s) as client,
    ):
        await client.send(prompt, Role.TRAFFIC)
    [record] = records
    return record


@asynccontextmanager
async def fitted(*servers, records=None, spec=None, **target):
    """The fit and the client that a soak of these servers would have."""
    async with attach(Target(urls=tuple(server.url for server in servers), **target)) as attached:
        fit = await fit_workload(attached, spec or load_spec(str(SMALL)), seed=0)
        yield fit, fit.client((records if records is not None else []).append)


async def soak_verdict(folder, *servers, policy="", duration_s=0.5):
    """A whole soak, but for drawing its reports."""
    (folder / "workload.yaml").write_text(SMALL.read_text() + policy)
    options = SoakOptions(
        target=Target(urls=tuple(server.url for server in servers)),
        duration_s=duration_s,
        workload=str(folder / "workload.yaml"),
        rate=100,
        out=folder / "run",
    )
    with patch("alh.soak.run.write_reports"):
        return (await asyncio.to_thread(soak, options)).verdict
