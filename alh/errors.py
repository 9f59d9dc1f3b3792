"""The failures that alh expects. Each message names the cause and, where there is one, the next step."""


class UsageError(Exception):
    """Wrong usage or unreadable input. The command exits 2."""


class NotReadyError(Exception):
    """The engine never gave a real completion. The command exits 3."""


class StartInterruptedError(NotReadyError):
    """Ctrl-C or SIGTERM came before there was anything to judge."""
