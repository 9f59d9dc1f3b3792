"""The training loop: short rows until the task is learnt, then rows of every length."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from alh.canary.training.forward import UNSCORED, Prediction
from alh.canary.training.muon import Muon
from alh.canary.training.rows import Batch, Batches

_log = logging.getLogger(__name__)

_MATRIX_RATE, _OTHER_RATE = 0.01, 0.004
_WARMUP_STEPS = 50
_DECAY_SHARE = 0.9
_DEPTH_DISCOUNT = 0.8  # a draft token counts only if those before it were accepted
_LOG_STEPS = 250
_HIDDEN_MATRIX = re.compile(r"(proj|proj_qkv|proj_z|fc)\.weight$")

Predict = Callable[[Batch], Sequence[Prediction]]


@dataclass(frozen=True)
class Lesson:
    row_length: int
    quote_share: float
    pass_accuracy: float


# Accuracy idles near 30% until the model finds the look-up. Very short rows of quotes bring that on at once.
_LESSONS = (Lesson(48, 0.7, 0.7), *(Lesson(length, 1 / 6, 0.88) for length in (128, 256, 512, 1024)))


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int  # after the lessons; it also caps each of them
    batch_tokens: int
    workers: int
    seed: str
    lessons: Sequence[Lesson] = _LESSONS
    row_lengths: Sequence[int] = (256, 512, 768, 1024, 1536, 2048, 3072, 3584, 4096)


def fit(model: nn.Module, predict: Predict, schedule: Schedule) -> None:
    """Trains the parameters of `model` that require gradients."""
    trainer = _Trainer(model, predict)
    for lesson in schedule.lessons:
        for batch in _batches(schedule, [lesson.row_length], lesson.quote_share):
            if trainer.step(batch, 1.0) >= lesson.pass_accuracy:
                break
        _log.info("step %d: done with rows of %d tokens", trainer.steps, lesson.row_length)
    for step, batch in enumerate(_batches(schedule, schedule.row_lengths, 0)):
        trainer.step(batch, min(1.0, (1 - step / schedule.steps) / _DECAY_SHARE))


def _batches(schedule: Schedule, row_lengths: Sequence[int], quote_share: float) -> Iterator[Batch]:
    batches = Batches(f"{schedule.seed}/{row_lengths}", row_lengths, schedule.batch_tokens, quote_share)
    return islice(DataLoader(batches, batch_size=None, num_workers=schedule.workers), schedule.steps)


class _Trainer:
    """Muon on the hidden matrices, and AdamW on the rest."""

    def __init__(self, model: nn.Module, predict: Predict) -> None:
        self.steps = 0
        self._predict = predict
        named = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self._parameters = list(named.values())
        matrices = [named.pop(name) for name in list(named) if _HIDDEN_MATRIX.search(name)]
        self._muon = Muon(matrices)
        self._adam = torch.optim.AdamW(named.values(), betas=(0.9, 0.95), weight_decay=0)

    def step(self, batch: Batch, rate_share: float) -> Tensor:
        """Returns the share of scored tokens that the first prediction got right."""
        self.steps += 1
        device = self._parameters[0].device
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            predictions = self._predict(batch.to(device))
            losses = [
                _DEPTH_DISCOUNT**depth * functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
                for depth, (logits, labels) in enumerate(predictions)
            ]
        torch.autograd.backward(losses)
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        rate_share *= min(1.0, self.steps / _WARMUP_STEPS)
        self._muon.step(_MATRIX_RATE * rate_share)
        self._adam.param_groups[0]["lr"] = _OTHER_RATE * rate_share
        self._adam.step()
        for parameter in self._parameters:
            parameter.grad = None
        logits, labels = predictions[0]
        accuracy = (logits.argmax(-1) == labels).sum() / (labels != UNSCORED).sum()
        if self.steps % _LOG_STEPS == 0:
            _log.info("step %d: loss %.5f, accuracy %.5f", self.steps, losses[0].item(), accuracy.item())
        return accuracy
