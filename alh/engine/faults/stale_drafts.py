"""A preempted request keeps its drafts (vLLM up to 0.13.0).

If its recomputation takes more than one chunk, the last one carries them. This is the scheduler's half
of the bug. The target still verifies those drafts, so the text stays right.
"""

from alh.engine.request import Request
from alh.engine.scheduler import Scheduler


class DraftKeepingScheduler(Scheduler):
    def _preempt(self, request: Request) -> None:
        drafts = request.drafts
        super()._preempt(request)
        request.drafts = drafts
