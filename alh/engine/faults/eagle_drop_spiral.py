"""No prefix hits on a hybrid model with EAGLE (vLLM 0.14.0 and 0.15.0; to 0.19.1 with two window sizes).

Each group drops EAGLE's block every time it is asked. The groups are asked until the length stops
shrinking, which is at zero.
"""

from collections.abc import Sequence

from alh.engine.cache.coordinator import Coordinator


class SpirallingCoordinator(Coordinator):
    def _longest(self, group: int, hashes: Sequence[bytes], limit: int) -> int:
        return max(0, super()._longest(group, hashes, limit) - 1)
