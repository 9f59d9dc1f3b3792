"""A repeated prompt misses on its second send (vLLM 0.27.1 to 0.29.0 with a retention interval of 0).

Only the prompt's last replayable boundary is kept, and EAGLE's lookup asks for the one below it. That
miss marks a junction, so the third send hits.
"""

from alh.engine.cache.retention import Retention


class SparseRetention(Retention):
    def _for_replay(self, last_replayable: int) -> set[int]:
        return {last_replayable}
