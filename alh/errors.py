"""The failures that alh expects. Each message names the cause and, where there is one, the next step."""

from importlib.util import find_spec

ENGINE_LIBRARIES = ("torch", "safetensors", "tokenizers")  # the light install leaves them out


class UsageError(Exception):
    """Wrong usage or unreadable input. The command exits 2."""


class NotReadyError(Exception):
    """The engine never gave a real completion. The command exits 3."""


class StartInterruptedError(NotReadyError):
    """Ctrl-C or SIGTERM came before there was anything to judge."""


def require_libraries(names: tuple[str, ...], needed_by: str) -> None:
    """Looks without importing, since torch takes seconds."""
    if missing := [name for name in names if not find_spec(name)]:
        raise UsageError(
            f"{needed_by} needs {', '.join(missing)}, which the light install leaves out. "
            f"Run `pip install {' '.join(missing)}`, or use the full image"
        )
