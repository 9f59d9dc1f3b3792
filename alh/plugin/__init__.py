"""alh's plugin for vLLM: patches, a request log and a KV audit, each switched on by a variable.

This package runs inside vLLM's processes. It imports only the standard library and what vLLM brings,
keeps to Python 3.10, and uses relative imports, because the launcher copies it under another name.
"""

import os

from .settings import Settings


def register() -> None:
    """The `vllm.general_plugins` entry point. Does nothing unless asked, and nothing a second time."""
    settings = Settings.from_environment(os.environ)
    if settings.patches or settings.request_log or settings.kv_audit:
        from .startup import start  # imports vLLM

        start(settings)
