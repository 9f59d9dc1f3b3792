"""The gaps between the chunks of one answer, packed for its record.

Half-precision seconds take two bytes a chunk, and are right to 0.05%.
"""

import binascii
import struct
from collections.abc import Iterable, Sequence
from operator import sub

import numpy as np
from numpy.typing import NDArray

_LONGEST_S = 65_504.0


def pack_gaps(arrived_at: Sequence[float]) -> str | None:
    """None for an answer of one chunk."""
    if len(arrived_at) < 2:
        return None
    gaps_s: Iterable[float] = map(sub, arrived_at[1:], arrived_at)
    if arrived_at[-1] - arrived_at[0] > _LONGEST_S:
        gaps_s = (min(gap_s, _LONGEST_S) for gap_s in gaps_s)
    return binascii.b2a_base64(struct.pack(f"<{len(arrived_at) - 1}e", *gaps_s), newline=False).decode()


def unpack_gaps(packed: Iterable[str | None]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The gaps of many answers, and for each gap its answer's place among them."""
    parts = list(map(_decoded, packed))
    counts = np.fromiter(map(len, parts), np.intp, len(parts)) // 2
    return np.frombuffer(b"".join(parts), "<f2").astype(np.float64), np.arange(len(parts)).repeat(counts)


def _decoded(packed: str | None) -> bytes:
    """Nothing for a cell of a log that holds something else."""
    try:
        gaps = binascii.a2b_base64(packed or "", strict_mode=True)
    except ValueError:
        return b""
    return b"" if len(gaps) % 2 else gaps
