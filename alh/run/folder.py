"""Where a run goes when it is given no --out."""

import secrets
import time
from pathlib import Path


def new_run_folder() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
