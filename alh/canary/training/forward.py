"""Runs the engine's own modules over whole rows, with every earlier token given (teacher forcing)."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from alh.canary.training.rows import Batch
from alh.engine.models import EagleHead, Llama

UNSCORED = -100  # the label that cross_entropy skips


class Prediction(NamedTuple):
    logits: Tensor  # [rows, slots, vocabulary]
    labels: Tensor  # [rows, slots]


def run_target(target: Llama, token_ids: Tensor, aux_layers: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    positions = torch.arange(token_ids.shape[-1], device=token_ids.device)

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if (window := target.config.windows[layer]) is None:
            return dense_attention(queries, keys, values)
        distance = positions[:, None] - positions
        return dense_attention(queries, keys, values, (distance >= 0) & (distance < window))

    return target.forward(token_ids, positions, attend, aux_layers)


def predict_answers(target: Llama, batch: Batch) -> Prediction:
    hidden, _ = run_target(target, batch.token_ids[:, :-1])
    return Prediction(target.logits(hidden), batch.token_ids.where(batch.is_answer, UNSCORED)[:, 1:])


def predict_drafts(target: Llama, head: EagleHead, batch: Batch, depth: int) -> list[Prediction]:
    """Item j is the (j+1)th draft token of each slot, from the slot that takes the first answer token on.

    As in serving, a slot sees the first pass of all slots up to itself, and its own later passes. Tokens that
    the head cannot propose are unscored.
    """
    with torch.no_grad():
        _, aux = run_target(target, batch.token_ids[:, :-1], head.aux_layers)
    slots = torch.arange(aux.shape[1], device=aux.device)
    first = int(batch.is_answer.any(0).int().argmax()) - 1
    own = slots[first:, None] == slots[first:]
    masks = [slots[first:, None] >= slots, *[own] * (depth - 1)]
    all_keys: list[Tensor] = []
    all_values: list[Tensor] = []

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        all_keys.append(keys)
        all_values.append(values)
        if len(all_keys) == 1:
            return dense_attention(queries, keys, values)
        mask = torch.cat(masks[: len(all_keys)], 1)
        return dense_attention(queries, torch.cat(all_keys, 1), torch.cat(all_values, 1), mask)

    draft_ids = torch.full((target.config.vocab_size,), UNSCORED, device=aux.device)
    proposable = torch.arange(len(head.d2t), device=aux.device)
    draft_ids[proposable + head.d2t] = proposable
    labels = draft_ids[batch.token_ids].where(batch.is_answer, UNSCORED)
    labels = functional.pad(labels, (0, depth), value=UNSCORED)
    token_ids = functional.pad(batch.token_ids, (0, depth))

    hidden = head(token_ids[:, slots + 1], slots, head.combine(aux).float(), attend)[:, first:]
    predictions = []
    for step in range(depth):
        positions = slots[first:] + step
        if step:
            hidden = head(token_ids[:, positions + 1], positions, hidden, attend)
        predictions.append(Prediction(head.logits(hidden), labels[:, positions + 2]))
    return predictions


def dense_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal unless a mask is given. Heads are repeated because the masked GPU kernel cannot share them."""
    group = queries.shape[2] // keys.shape[2]
    keys, values = (tensor.repeat_interleave(group, 2).transpose(1, 2) for tensor in (keys, values))
    return functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, mask, is_causal=mask is None
    ).transpose(1, 2)
