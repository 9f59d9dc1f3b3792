"""What is kept of an answer's tokens, so that two answers to one prompt can be compared: hashes and figures."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROW = np.dtype([("hash", "<u4"), ("logprob", "<f2"), ("margin", "<f2"), ("ends_step", "?")])
_MOST_NATS = 1000.0
# Rounding moved no logprob by over 0.125 on a small model. Large ones, and mixtures of experts, are given room.
GROSS_NATS = 2.0
_MARGIN_TO_DRIFT = 3  # rounding that turns a fork at some margin moves the earlier logprobs about as far
_TIE_NATS = 0.01


class Token(NamedTuple):
    text: str
    logprob: float
    margin: float  # over the likeliest other token; negative if that was likelier


@dataclass(frozen=True)
class Divergence:
    """Of an answer from an earlier one. Only their common start can be compared, and the token that forks."""

    common_share: float
    drift_nats: float  # the largest change of a logprob before the fork
    margin_nats: float  # how far the fork was from a tie; 0 if there is none
    extra_steps: int | None  # over the common start; None if the steps are not known

    def is_damage(self, limit_nats: float) -> bool:
        """Whether one such answer is past rounding, on a server whose rounding seldom passes the limit."""
        is_wide = self.margin_nats > max(limit_nats, _MARGIN_TO_DRIFT * self.drift_nats)
        return is_wide or max(self.margin_nats, self.drift_nats) > GROSS_NATS


@dataclass(frozen=True)
class TokenTrace:
    rows: NDArray[np.void]

    @classmethod
    def of(cls, prompt: str, tokens: Sequence[Token], step_tokens: Sequence[int]) -> TokenTrace:
        """Each hash covers the prompt and the tokens so far, so it tells nothing to one who lacks the prompt."""
        digest, hashes = hashlib.blake2s(prompt.encode(errors="replace"), digest_size=4), []
        for token in tokens:
            digest.update(token.text.encode(errors="replace") + b"\0")
            hashes.append(int.from_bytes(digest.digest()))
        rows = np.zeros(len(tokens), _ROW)
        rows["hash"] = hashes
        figures = np.clip([(token.logprob, token.margin) for token in tokens], -_MOST_NATS, _MOST_NATS)
        rows["logprob"], rows["margin"] = figures.T
        rows["ends_step"][[end - 1 for end in accumulate(step_tokens) if end <= len(tokens)]] = True
        return cls(rows)

    def pack(self) -> str:
        return base64.b64encode(self.rows.tobytes()).decode()

    @classmethod
    def unpack(cls, packed: str | None) -> TokenTrace | None:
        """None too for a cell of a log that holds something else."""
        with suppress(ValueError):
            if len(rows := np.frombuffer(base64.b64decode(packed or "", validate=True), _ROW)):
                return cls(rows)
        return None

    def divergence_from(self, earlier: TokenTrace) -> Divergence:
        length = min(len(self.rows), len(earlier.rows))
        old, new = earlier.rows[:length], self.rows[:length]
        fork = int(np.argmin(np.append(old["hash"] == new["hash"], False)))
        drift = np.abs(new["logprob"][:fork].astype(float) - old["logprob"][:fork]).max(initial=0)
        margins = (float(old["margin"][fork]), float(new["margin"][fork])) if fork < length else (0.0, 0.0)
        # A default repetition penalty moves the tie: one side then leads by as much as the other trails.
        is_penalised = bool((earlier.rows["margin"] < -_TIE_NATS).any())
        # Where a step ends before the fork is up to the common text alone, so this count leans to neither side.
        extra_steps = int(new["ends_step"][:fork].sum()) - int(old["ends_step"][:fork].sum())
        return Divergence(
            common_share=fork / len(earlier.rows),
            drift_nats=float(drift),
            margin_nats=abs(sum(margins)) / 2 if is_penalised else max(map(abs, margins)),
            extra_steps=extra_steps if old["ends_step"].any() and new["ends_step"].any() else None,
        )


def divergence(earlier: str | None, later: str | None) -> Divergence | None:
    """Of two packed traces; None unless there are both."""
    old, new = TokenTrace.unpack(earlier), TokenTrace.unpack(later)
    return new.divergence_from(old) if old and new else None
