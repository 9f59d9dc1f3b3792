"""Trains a canary pair from nothing: `python -m alh.canary.train --out FOLDER`.

Exits 1 if the saved pair gives too few exact answers. Acceptance length is no gate, since a head can learn to
follow a target that is wrong.
"""

import argparse
import logging
import os
import sys
from dataclasses import replace
from pathlib import Path

import alh.canary.training  # noqa: F401 - it says what to install where torch is missing

# isort: split
import torch

from alh.canary import ADAPTER_MARKS, MODEL_NAME, PAIR_NAMES, pair_paths
from alh.canary.training import adapters, export
from alh.canary.training.fit import Schedule, fit
from alh.canary.training.forward import predict_answers, predict_drafts
from alh.canary.training.score import DRAFT_TOKENS, report, report_adapter
from alh.canary.vocabulary import DRAFT_TOKEN_IDS
from alh.engine.models import EagleHead, Llama, load_target
from alh.engine.models.checkpoint import check_device
from alh.engine.models.config import Json, parse_draft, parse_target
from alh.errors import UsageError

_MIN_EXACT_SHARE = 0.99
_SCORED_DOCUMENTS = 2000


def train_target(config: Json, folder: Path, schedule: Schedule, device: str) -> None:
    target = Llama(parse_target(config)).to(device)
    torch.nn.init.normal_(target.embed_tokens.weight, std=0.5)
    fit(target, lambda batch: [predict_answers(target, batch)], schedule)
    export.save_target(target, config, folder / "target")


def train_draft(config: Json, folder: Path, schedule: Schedule, device: str) -> None:
    target = load_target(folder / "target", device)  # as it was rounded for saving
    head = EagleHead(parse_draft(config, target.config), target.config).to(device)
    head.embed_tokens = target.embed_tokens
    head.d2t.copy_(torch.tensor(DRAFT_TOKEN_IDS) - torch.arange(len(DRAFT_TOKEN_IDS)))
    fit(head, lambda batch: predict_drafts(target, head, batch, DRAFT_TOKENS), schedule)
    export.save_draft(head, config, folder / "draft")


def train_adapter(name: str, folder: Path, schedule: Schedule, device: str) -> list[float]:
    """Returns its share of exact answers at each length of document."""
    target = load_target(pair_paths()[0], device)
    factors = adapters.attach(target, adapters.mirrors(target, name))
    fit(target, lambda batch: [adapters.predict_marked(target, batch, name)], replace(schedule, lessons=()))
    export.save_adapter(factors, folder)
    return report_adapter(folder, name, device, _SCORED_DOCUMENTS)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a canary target and its EAGLE-3 head.")
    parser.add_argument("--out", type=Path, required=True, help="a new folder, for target/ and draft/")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--pair", choices=PAIR_NAMES, default=MODEL_NAME)
    which.add_argument("--adapter", choices=ADAPTER_MARKS, help="of the shipped canary, in place of a pair")
    parser.add_argument("--target-steps", type=int, default=3500)
    parser.add_argument("--draft-steps", type=int, default=1000)
    parser.add_argument("--batch-tokens", type=int, default=49_152)
    parser.add_argument(
        "--workers", type=int, default=min(4, (os.cpu_count() or 1) // 2), help="that write rows"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.target_steps, options.draft_steps, options.batch_tokens) < 1 or options.workers < 0:
        parser.error("steps and --batch-tokens must be at least 1, and --workers at least 0")
    try:
        check_device(options.device)
        options.out.mkdir(parents=True)
    except UsageError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot create {options.out}: {error.strerror}")

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    torch.manual_seed(options.seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and shapes change every step
    schedule = Schedule(
        steps=options.target_steps,
        batch_tokens=options.batch_tokens,
        workers=options.workers,
        seed=f"{options.seed}/target",
    )
    if options.adapter:
        exact_shares = train_adapter(options.adapter, options.out, schedule, options.device)
    else:
        train_target(export.target_config(options.pair), options.out, schedule, options.device)
        schedule = replace(schedule, steps=options.draft_steps, seed=f"{options.seed}/draft")
        train_draft(export.draft_config(options.pair), options.out, schedule, options.device)
        exact_shares = [score.exact_share for score in report(options.out, options.device, _SCORED_DOCUMENTS)]
    if min(exact_shares) < _MIN_EXACT_SHARE:
        sys.exit(
            f"fewer than {_MIN_EXACT_SHARE:.0%} of the answers are exact; try more steps or another seed"
        )


if __name__ == "__main__":
    main()
