"""Reads a small text file, however an editor saved it."""

from pathlib import Path

from alh.errors import UsageError


def read_text(path: Path, max_bytes: int, kind: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise UsageError(f"{path} is larger than the limit of {max_bytes // 1024:,} KiB for a {kind}")
    for encoding in ["utf-16"] if content.startswith((b"\xff\xfe", b"\xfe\xff")) else ["utf-8-sig", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if not text.strip():
            raise UsageError(f"{path} is empty")
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UsageError(f"{path} is not text; save the {kind} as UTF-8")
