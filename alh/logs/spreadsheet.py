"""Keeps text in a CSV cell from becoming a formula, in a way that reading the file undoes.

The characters are those of OWASP's "CSV Injection" page, full-width forms included.
"""

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")

# How programs write "no value". A prompt type may be called any of these; an error or a number may not.
NULL_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "-", "\\n"})
SUCCESS_WORDS = NULL_WORDS | {"false", "0", "0.0"}


def guard(text: str) -> str:
    return f"'{text}" if _needs_guard(text) else text


def unguard(cell: str) -> str | None:
    """The exact text that `guard` protected, or None for a cell that it did not."""
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else None


def _needs_guard(text: str) -> bool:
    bare = text.lstrip("'")
    return bare.startswith(_FORMULA_STARTS) or bare != bare.strip()
