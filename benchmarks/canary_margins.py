"""How often a canary's drafter errs by itself, and how often it comes so near to a tie that rounding could decide.

python -m benchmarks.canary_margins canary canary-window [--requests 100000] [--device cuda]

A request is a new document of 1,000 tokens and an answer of 40. Its margin is the least by which a draft token that
should be accepted leads its rival, in nats, in the steps that a sound drafter would take.
"""

import argparse

import torch

from alh.canary import PAIR_NAMES, pair_paths
from alh.canary.documents import RARE_SHARE
from alh.canary.training.forward import UNSCORED, Prediction, predict_drafts
from alh.canary.training.score import DRAFT_TOKENS, unseen_batches
from alh.engine.models import load_draft, load_target

_OUTPUT_TOKENS = 40
_BOUNDS = (0.125, 1, 2)  # the first is the widest margin that a GPU's rounding was seen to turn


def least_margins(drafts: list[Prediction]) -> torch.Tensor:
    logits, labels = (torch.stack(parts) for parts in zip(*drafts, strict=True))
    right = labels.clamp(min=0)[..., None]
    margins = logits.gather(-1, right)[..., 0] - logits.scatter(-1, right, -torch.inf).amax(-1)
    is_reached = (labels != UNSCORED).cumprod(0).bool()
    by_slot, accepted = margins.where(is_reached, torch.inf).amin(0).cpu(), is_reached.sum(0).cpu()
    least, slots = torch.full((len(by_slot),), torch.inf), torch.zeros(len(by_slot), 1, dtype=torch.int64)
    while (is_running := slots[:, 0] < _OUTPUT_TOKENS - 1).any():
        least = least.minimum(by_slot.gather(1, slots)[:, 0].where(is_running, torch.inf))
        slots = (slots + accepted.gather(1, slots) + 1).clamp(max=_OUTPUT_TOKENS - 1)
    return least


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", nargs="+", choices=PAIR_NAMES)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.pairs:
        target = load_target(pair_paths(name)[0], options.device)
        head = load_draft(pair_paths(name)[1], target)
        batches = unseen_batches(1000, options.requests, RARE_SHARE, head.d2t.device)
        margins = torch.cat(
            [least_margins(predict_drafts(target, head, batch, DRAFT_TOKENS)) for batch in batches]
        )
        near = ", ".join(f"{int((margins.abs() < bound).sum())} within {bound}" for bound in _BOUNDS)
        print(f"{name}: of {len(margins):,}, {int((margins < 0).sum())} err; {near} of a tie", flush=True)


if __name__ == "__main__":
    main()
