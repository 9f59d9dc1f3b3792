"""Llama targets and EAGLE-3 heads, read from checkpoints in the format that vLLM loads.

The modules keep no cache. Attention and recurrent state are passed in, so the same code serves from paged
memory and trains.
"""

from alh.engine.models.checkpoint import load_draft, load_target
from alh.engine.models.config import ModelConfig
from alh.engine.models.eagle import EagleHead
from alh.engine.models.layers import Attend
from alh.engine.models.llama import Llama
from alh.engine.models.recurrent import Advance, Pass, Recur

__all__ = [
    "Advance",
    "Attend",
    "EagleHead",
    "Llama",
    "ModelConfig",
    "Pass",
    "Recur",
    "load_draft",
    "load_target",
]
