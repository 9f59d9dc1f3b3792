"""The canary: tiny target models with EAGLE-3 heads, whose right answers follow from the prompt.

Only `train` and `training` import torch.
"""

from pathlib import Path

from alh.errors import UsageError

MODEL_NAME = "canary"
WINDOW_MODEL_NAME = "canary-window"
RECURRENT_MODEL_NAME = "canary-recurrent"
PAIR_NAMES = (MODEL_NAME, WINDOW_MODEL_NAME, RECURRENT_MODEL_NAME)


def pair_paths(name: str = MODEL_NAME) -> tuple[Path, Path]:
    """The checkpoint folders of a shipped pair: the target's, then the draft's."""
    if name not in PAIR_NAMES:
        raise UsageError(f"no canary pair is called {name!r}; alh ships {', '.join(PAIR_NAMES)}")
    folder = Path(__file__).parent / "weights" / name
    return folder / "target", folder / "draft"
