"""Sentinels and twins are judged one by one, so they are taken back out of the columns."""

import numpy as np

from alh.model.batch import Requests
from alh.model.records import RequestRecord, Role


def fixed_prompts(requests: Requests) -> list[RequestRecord]:
    """The sentinels, twins and warm-ups. Steps count only beside the tokens that they accepted."""
    r = requests[
        requests.has_role(Role.SENTINEL) | requests.has_role(Role.TWIN) | requests.has_role(Role.WARMUP)
    ]
    return list(r.with_columns(spec_steps=np.where(r.accepted_tokens >= 0, r.spec_steps, np.nan)).records())
