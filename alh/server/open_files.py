"""Each request in flight holds a socket, and the usual soft limit is 1,024 open files."""

import resource
from contextlib import suppress

_WANTED = 65536


def allow_many_connections() -> None:
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < _WANTED:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most if 0 <= most < _WANTED else _WANTED, most))
