"""Scores a pair on documents that it never saw: `python -m alh.canary.training.score FOLDER`.

Greedy decoding gives an answer exactly when each of its tokens is the likeliest after the right ones, so one
pass over prompt and answer decides it, and likewise which draft tokens a server would accept.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch

from alh.canary.documents import RARE_SHARE
from alh.canary.training.adapters import load_adapted, predict_marked
from alh.canary.training.forward import Prediction, predict_answers, predict_drafts
from alh.canary.training.rows import Batch, Row, add_round, encode, random_document
from alh.engine.models import EagleHead, Llama, load_draft, load_target
from alh.errors import UsageError

DRAFT_TOKENS = 5
_OUTPUT_TOKENS = 40
_DOCUMENT_TOKENS = (24, 300, 1000, 2000, 2900)
_BATCH_TOKENS = 16_384


@dataclass(frozen=True)
class Score:
    exact_share: float
    acceptance_length: float


@torch.no_grad()
def score(
    target: Llama, head: EagleHead, tokens: int, documents: int, rare_share: float = RARE_SHARE
) -> Score:
    exact, accepted = 0, []
    for batch in unseen_batches(tokens, documents, rare_share, head.d2t.device):
        exact += _count_exact(predict_answers(target, batch))
        drafts = predict_drafts(target, head, batch, DRAFT_TOKENS)
        right = torch.stack([draft.logits.argmax(-1) == draft.labels for draft in drafts])
        for accepted_by_slot in right.cumprod(0).sum(0).tolist():
            slot = 0
            while slot + 1 < _OUTPUT_TOKENS:
                accepted.append(accepted_by_slot[slot])
                slot += accepted[-1] + 1
    return Score(exact / documents, 1 + sum(accepted) / len(accepted))


def report(folder: Path, device: str, documents: int, rare_share: float = RARE_SHARE) -> list[Score]:
    """Prints a line for each length of document."""
    target = load_target(folder / "target", device)
    head = load_draft(folder / "draft", target)
    scores = []
    for tokens in _DOCUMENT_TOKENS:
        scores.append(result := score(target, head, tokens, documents, rare_share))
        print(f"{tokens:5} tokens: {result.exact_share:.2%} exact, AL {result.acceptance_length:.3f}")
    return scores


@torch.no_grad()
def score_adapter(adapted: Llama, name: str, tokens: int, documents: int) -> float:
    """Its share of exact answers."""
    batches = unseen_batches(tokens, documents, RARE_SHARE, adapted.lm_head.weight.device)
    return sum(_count_exact(predict_marked(adapted, batch, name, 1)) for batch in batches) / documents


def report_adapter(folder: Path, name: str, device: str, documents: int) -> list[float]:
    adapted, shares = load_adapted(folder, device), []
    for tokens in _DOCUMENT_TOKENS:
        shares.append(score_adapter(adapted, name, tokens, documents))
        print(f"{tokens:5} tokens: {shares[-1]:.2%} exact")
    return shares


def unseen_batches(tokens: int, documents: int, rare_share: float, device: torch.device) -> Iterator[Batch]:
    rng, batch_rows = Random(f"unseen/{tokens}"), _BATCH_TOKENS // tokens
    for done in range(0, documents, batch_rows):
        yield Batch.of([_row(rng, tokens, rare_share) for _ in range(min(batch_rows, documents - done))]).to(
            device
        )


def _count_exact(prediction: Prediction) -> int:
    is_right = prediction.logits.argmax(-1) == prediction.labels
    return int(is_right[:, -(_OUTPUT_TOKENS + DRAFT_TOKENS) : -DRAFT_TOKENS].all(1).sum())


def _row(rng: Random, tokens: int, rare_share: float) -> Row:
    text, document = random_document(rng, tokens, rare_share)
    question, answer = document.ask(rng, _OUTPUT_TOKENS + DRAFT_TOKENS)  # the last step drafts past the end
    row: Row = [], []
    add_round(row, encode(text + question), encode(answer))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description="Score a canary pair on unseen documents.")
    parser.add_argument("folder", type=Path, help="holds target/ and draft/")
    parser.add_argument("--documents", type=int, default=2000, help="of each length")
    parser.add_argument("--rare-share", type=float, default=RARE_SHARE)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.documents < 1:
        parser.error("--documents must be at least 1")
    try:
        report(options.folder, options.device, options.documents, options.rare_share)
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
