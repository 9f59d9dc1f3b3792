"""The canary: tiny target models with EAGLE-3 heads, whose right answers follow from the prompt.

Only `train` and `training` import torch.
"""

from pathlib import Path
from types import MappingProxyType

from alh.errors import UsageError

MODEL_NAME = "canary"
WINDOW_MODEL_NAME = "canary-window"
RECURRENT_MODEL_NAME = "canary-recurrent"
TWO_WINDOWS_MODEL_NAME = "canary-two-windows"
DELTA_NET_MODEL_NAME = "canary-delta-net"
PAIR_NAMES = (
    MODEL_NAME,
    WINDOW_MODEL_NAME,
    TWO_WINDOWS_MODEL_NAME,
    RECURRENT_MODEL_NAME,
    DELTA_NET_MODEL_NAME,
)
# The plain canary's LoRA adapters, and what each writes after a record's key in place of the colon.
ADAPTER_MARKS = MappingProxyType({"canary-equals": "=", "canary-dash": "-"})

_WEIGHTS = Path(__file__).parent / "weights"


def pair_paths(name: str = MODEL_NAME) -> tuple[Path, Path]:
    """The checkpoint folders of a shipped pair: the target's, then the draft's."""
    if name not in PAIR_NAMES:
        raise UsageError(f"no canary pair is called {name!r}; alh ships {', '.join(PAIR_NAMES)}")
    return _WEIGHTS / name / "target", _WEIGHTS / name / "draft"


def adapter_path(name: str) -> Path:
    return _WEIGHTS / name
