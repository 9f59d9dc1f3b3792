"""A small process between alh and an engine, so that the engine never outlives alh.

It reads the engine's command as a line of JSON, runs it, and copies its output with secrets taken out. Once
alh closes the pipe `whole_log`, it copies lines without their messages, which may quote a user's prompt. When
standard input closes, which happens however alh ends, or when the engine exits, it ends every process that
the engine started. It exits with the engine's status.
"""

import ctypes
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

import psutil

from alh.server.redaction import redact

GRACE_S = 10.0
_POLL_S = 0.2
_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_RUN = 127  # as in a shell
WITHHOLDING = "[alh] The workload holds your own text, so the engine's messages are left out from here on.\n"

_HEAD_CHARACTERS = 1000
# vLLM's prefixes are `(EngineCore pid=1) ` and `ERROR 01-02 03:04:05 [core.py:67] `.
_LINE = re.compile(
    r"(?P<process>\(\w{1,40} pid=\d+\) )?"
    r"(?P<place>(?:WARNING|ERROR|CRITICAL) \d\d-\d\d \d\d:\d\d:\d\d \[[\w./]+\.py:\d+\] )?"
    r"(?:(?P<trace>Traceback \(most recent call last\):"
    r'|[ |]+File "(?P<file>[^"\0]+)", line \d+, in [\w<>]+$'
    r"|(?:\w+\.)*[A-Z][A-Za-z]{0,40}(?:Error|Exception)(?=:|$)))?",
    re.ASCII,
)


def main() -> int:
    orders = json.loads(sys.stdin.readline())
    if sys.platform == "linux":
        # Workers whose parent has died, or that left its process group, stay our descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        engine = subprocess.Popen(
            orders["argv"],
            env=orders["environment"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    except (OSError, ValueError) as error:
        print(f"cannot run {orders['argv'][0]}: {getattr(error, 'strerror', error)}")
        return _CANNOT_RUN
    copier = threading.Thread(
        target=_copy_log, args=(engine.stdout, orders["secrets"], orders["whole_log"]), daemon=True
    )
    copier.start()
    try:
        while (status := engine.poll()) is None and not select.select([sys.stdin], [], [], _POLL_S)[0]:
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_tree(engine.pid)
        copier.join(GRACE_S)
    return 128 - status if status and status < 0 else status or 0


def _copy_log(output: IO[bytes], secrets: Sequence[str], whole_log: int) -> None:
    closed, is_whole = select.poll(), True
    closed.register(whole_log, select.POLLIN)
    for line in map(os.fsdecode, output):
        # Asked after the line is read, so that one about a request that followed the closing is never whole.
        if is_whole and closed.poll(0):
            is_whole = False
            _write(WITHHOLDING)
        _write(redact(line if is_whole else without_message(line), secrets))


def _write(text: str) -> None:
    with suppress(OSError):  # a full disk must not block the engine on its pipe
        os.write(sys.stdout.fileno(), os.fsencode(text))


def _end_tree(process_group: int) -> None:
    for request in (signal.SIGTERM, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process_group, request)
        for process in descendants:
            with suppress(psutil.Error, OSError):
                # Only once each: to many servers a second signal means "skip the clean-up".
                if os.getpgid(process.pid) != process_group:
                    process.send_signal(request)
        psutil.wait_procs(descendants, GRACE_S)


def without_message(line: str) -> str:
    """What may be kept of an engine's log line that could quote a prompt: when, where and what type of error.

    Empty where nothing is left. A frame in a file that is not here comes from a traceback in a prompt.
    """
    parts = _LINE.match(line[:_HEAD_CHARACTERS])
    assert parts  # every part of it is optional
    trace = parts["trace"] or ""
    if parts["file"] and not os.access(parts["file"], os.F_OK):
        trace = ""
    if not (trace or parts["place"]):
        return ""
    return f"{parts['process'] or ''}{parts['place'] or ''}{trace}".rstrip() + "\n"


if __name__ == "__main__":
    sys.exit(main())
