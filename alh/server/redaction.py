"""Takes secrets out of text that alh stores or prints."""

import re
from collections.abc import Iterable

_PLACEHOLDER_LENGTH = 8  # shorter keys, such as `x` or `EMPTY`, also turn up inside ordinary words


def redact(text: str, secrets: Iterable[str]) -> str:
    # Longest first, so that hiding one never leaves part of another.
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        pattern = re.escape(secret)
        text = re.sub(
            rf"(?<!\w){pattern}(?!\w)" if len(secret) < _PLACEHOLDER_LENGTH else pattern, "[secret]", text
        )
    return text
