"""Opens a file, a pipe or a gzip of either as a stream that can be rewound."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from alh.errors import UsageError

ARCHIVE_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9")
PARQUET_MAGIC = b"PAR1"


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if not stream.seekable():
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
            if starts_with(stream, b"\x1f\x8b"):
                stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb")))
            yield stream
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def starts_with(stream: IO[bytes], *magics: bytes) -> bool:
    stream.seek(0)
    start = stream.read(16)
    stream.seek(0)
    return start.startswith(magics)
