"""Users' text as label values: short, valid UTF-8, and still distinct."""

import zlib

MAX_LABEL_CHARACTERS = 120


def label_value(text: str | None) -> str:
    if not text or (len(text) <= MAX_LABEL_CHARACTERS and text.isprintable()):
        return text or ""
    return with_checksum(text)


def with_checksum(text: str) -> str:
    suffix = f"~{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
    start = text[: MAX_LABEL_CHARACTERS - len(suffix)]
    return "".join(character if character.isprintable() else "?" for character in start) + suffix
