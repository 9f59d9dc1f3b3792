"""Sentinels and twins are judged one by one, so they are taken back out of the columns."""

import numpy as np

from alh.model.batch import Requests
from alh.model.records import RequestRecord, Role


def fixed_prompts(requests: Requests) -> list[RequestRecord]:
    """Sentinels, twins, warm-ups, known answers and rechecks. Steps count only beside the tokens that they accepted."""
    roles = Role.SENTINEL, Role.TWIN, Role.WARMUP, Role.KNOWN_ANSWER, Role.RECHECK
    r = requests[np.logical_or.reduce([requests.has_role(role) for role in roles])]
    return list(r.with_columns(spec_steps=np.where(r.accepted_tokens >= 0, r.spec_steps, np.nan)).records())
