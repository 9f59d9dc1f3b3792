"""LoRA adapters (Hu et al., 2021) for the plain canary. Each recites with a mark of its own after a key.

That alone needs no other keys or values, and a cache that mixed up adapters would go unseen. So each starts as
a mirror: it negates some features of the keys and values, and undoes that in the queries and the output.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils import parametrize

from alh.canary import ADAPTER_MARKS, pair_paths
from alh.canary.training.forward import UNSCORED, Prediction, run_target
from alh.canary.training.rows import Batch
from alh.canary.vocabulary import IS, TOKEN_IDS
from alh.engine.models import Llama, load_target
from alh.engine.models.checkpoint import layout, unfused_tensors

RANK = 16  # the most that vLLM takes unless it is told otherwise

Factors = tuple[Tensor, Tensor]  # A [rank, inputs] and B [outputs, rank]; the weight gains B @ A


class _Update(nn.Module):
    """Of one weight, which may stack several projections."""

    def __init__(self, factors: list[Factors]) -> None:
        super().__init__()
        self.downs, self.ups = (nn.ParameterList(each) for each in zip(*factors, strict=True))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return weight + torch.cat([up @ down for down, up in zip(self.downs, self.ups, strict=True)])


def attach(target: Llama, start: dict[str, Factors]) -> dict[str, Factors]:
    """Adapts every projection of the target's layers, and returns the factors by name, for training."""
    attached: dict[str, Factors] = {}
    for name, _, rows in list(layout(target)):
        if name.endswith("proj.weight"):
            parts = [part.removesuffix(".weight") for part in rows]
            update = _Update([start[part] for part in parts])
            parametrize.register_parametrization(
                target.get_submodule(name.removesuffix(".weight")), "weight", update
            )
            attached.update(zip(parts, zip(update.downs, update.ups, strict=True), strict=True))
    return attached


def load_adapted(folder: Path, device: str = "cpu") -> Llama:
    tensors = {
        name.removeprefix("base_model.model.model."): tensor.float()
        for name, tensor in load_file(folder / "adapter_model.safetensors", device).items()
    }
    names = {name.partition(".lora_")[0] for name in tensors}
    target = load_target(pair_paths()[0], device)
    attach(
        target, {name: (tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"]) for name in names}
    )
    return target


def predict_marked(adapted: Llama, batch: Batch, name: str, read_share: float = 0.75) -> Prediction:
    """It reads its own mark at `read_share` of the places, since a prompt may end in the plain canary's answer."""
    is_mark = batch.is_answer & (batch.token_ids == TOKEN_IDS[IS])
    marked = batch.token_ids.masked_fill(is_mark, ord(ADAPTER_MARKS[name]))
    read = marked.where(torch.rand(marked.shape, device=marked.device) < read_share, batch.token_ids)
    hidden, _ = run_target(adapted, read[:, :-1])
    return Prediction(adapted.logits(hidden), marked.where(batch.is_answer, UNSCORED)[:, 1:])


def mirrors(target: Llama, adapter: str) -> dict[str, Factors]:
    """They change no logit, and each adapter's negate other features."""
    config, factors = target.config, {}
    half = config.head_dim // 2
    # The slowest rotations carry the content. A pair turns together, so both its features are negated.
    pairs = torch.arange(half).flip(0)[list(ADAPTER_MARKS).index(adapter) :: len(ADAPTER_MARKS)]
    is_negated = torch.isin(torch.arange(config.head_dim) % half, pairs[: RANK // config.num_heads // 2])
    for name, weight in unfused_tensors(target).items():
        if not name.endswith("proj.weight"):
            continue
        down, up = (
            torch.randn_like(weight[:RANK]) / weight.shape[1] ** 0.5,
            weight.new_zeros(len(weight), RANK),
        )
        if "self_attn" in name:
            features = weight.shape[1] if "o_proj" in name else len(weight)
            picked = torch.eye(features)[is_negated.repeat(features // config.head_dim)].to(weight.device)
            own = (picked, weight @ picked.T) if "o_proj" in name else (picked @ weight, picked.T)
            down[: len(picked)], up[:, : len(picked)] = own[0], -2 * own[1]
        factors[name.removesuffix(".weight")] = down, up
    return factors
