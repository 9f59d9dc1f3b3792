"""Extra requests that a soak hangs up on, as clients do. An engine has to give their blocks back in good order."""

import asyncio
from random import Random
from typing import NoReturn

from msgspec.structs import replace

from alh.load.client import Client
from alh.workload.plan import Plan
from alh.workload.sizing import filler_text

_POLL_S = 0.25
_NEW_WORDS = 16  # so that there is a prefill to cut short


async def keep_cancelling(client: Client, plan: Plan) -> NoReturn:
    """On hot prefixes, before the first token and after it. They keep pace with the answered traffic."""
    rng, cancelled = Random(f"{plan.seed}/cancel"), 0
    hot = [prompt for index in range(plan.spec.types.hot) for prompt in plan.questions(index, 1)]
    while True:
        await asyncio.sleep(_POLL_S)
        due = plan.spec.cancel_share * client.answered_traffic
        while hot and cancelled < due:
            prompt, cancelled = rng.choice(hot), cancelled + 1
            if prompt.tail:
                prompt = replace(prompt, tail=filler_text(plan.spec.content, rng, _NEW_WORDS) + prompt.tail)
            await client.cancel(prompt, mid_stream=cancelled % 2 == 1)
