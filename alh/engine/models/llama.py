"""The target: a Llama, some of whose layers may be recurrent. Attributes are named as a checkpoint's tensors are."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from alh.engine.models.config import ModelConfig
from alh.engine.models.delta_net import GatedDeltaNet
from alh.engine.models.layers import (
    Attend,
    GatedAttention,
    Mlp,
    Rotary,
    Rotation,
    SelfAttention,
    embedding,
    residual_norm,
)
from alh.engine.models.recurrent import Recur, Recurrence, from_the_start


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.is_recurrent, self.is_qwen = index in config.recurrent_layers, bool(config.delta_net)
        self.input_layernorm = residual_norm(config)
        if not self.is_recurrent:
            self.self_attn = (
                GatedAttention(config, index)
                if self.is_qwen
                else SelfAttention(config, index, config.hidden_size)
            )
        elif config.delta_net:
            self.linear_attn = GatedDeltaNet(config, config.delta_net, index)
        else:
            self.recurrence = Recurrence(config, index)
        self.post_attention_layernorm = residual_norm(config)
        self.mlp = Mlp(config)

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend, recur: Recur) -> Tensor:
        normed = self.input_layernorm.forward(hidden)
        if self.is_recurrent:
            hidden = hidden + (self.linear_attn if self.is_qwen else self.recurrence).forward(normed, recur)
        else:
            hidden = hidden + self.self_attn.forward(normed, rotation, attend)
        return hidden + self.mlp.forward(self.post_attention_layernorm.forward(hidden))


class Llama(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.rotary = Rotary(config)
        self.embed_tokens = embedding(config)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))
        self.norm = residual_norm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attend: Attend,
        aux_layers: Sequence[int] = (),
        recur: Recur = from_the_start,
    ) -> tuple[Tensor, Tensor]:
        """The last residual stream, and those after each of `aux_layers` layers side by side, for a head."""
        rotation = self.rotary.forward(positions)
        hidden = self.embed_tokens.forward(token_ids)
        aux = [hidden] if 0 in aux_layers else []
        for depth, layer in enumerate(self.layers, 1):
            hidden = layer.forward(hidden, rotation, attend, recur)
            if depth in aux_layers:
                aux.append(hidden)
        return hidden, torch.cat(aux, -1) if aux else hidden[..., :0]

    def logits(self, hidden: Tensor) -> Tensor:
        """The final norm is applied here, so that only the rows that are sampled pay for it."""
        return self.lm_head.forward(self.norm.forward(hidden))
