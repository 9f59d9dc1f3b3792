"""Sentinels and twins are judged one by one, so they are taken back out of the columns."""

import math

from alh.model.batch import Requests
from alh.model.records import RequestRecord, Role


def fixed_prompts(requests: Requests) -> list[RequestRecord]:
    """The sentinels, twins and warm-ups, with the fields that are judged."""

    def whole(value: float) -> int | None:
        return int(value) if math.isfinite(value) and value >= 0 else None

    r = requests
    return [
        RequestRecord(
            timestamp=float(observed_at),
            role=Role(r.role[i]),
            prompt_type=r.prompt_type[i],
            prompt_id=whole(r.prompt_id[i]),
            sweep=whole(r.sweep[i]),
            spec_steps=whole(r.spec_steps[i]) if r.accepted_tokens[i] >= 0 else None,
            accepted_tokens=whole(r.accepted_tokens[i]),
            text_crc=whole(r.text_crc[i]),
            error=r.error[i],
        )
        for i, observed_at in enumerate(r.observed_at)
        if r.role[i] in (Role.SENTINEL, Role.TWIN, Role.WARMUP)
    ]
