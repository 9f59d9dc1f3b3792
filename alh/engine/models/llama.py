"""The target model. Attributes are named as the checkpoint's tensors are."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from alh.engine.models.config import ModelConfig
from alh.engine.models.layers import Attend, Mlp, RmsNorm, Rotary, Rotation, SelfAttention, embedding
from alh.engine.models.recurrent import Recur, Recurrence


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.is_recurrent = index in config.recurrent_layers
        self.input_layernorm = RmsNorm(config)
        if self.is_recurrent:
            self.recurrence = Recurrence(config, index)
        else:
            self.self_attn = SelfAttention(config, index, config.hidden_size)
        self.post_attention_layernorm = RmsNorm(config)
        self.mlp = Mlp(config)

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend, recur: Recur | None) -> Tensor:
        normed = self.input_layernorm.forward(hidden)
        if self.is_recurrent:
            assert recur is not None, "a model with recurrent layers needs `recur`"
            hidden = hidden + self.recurrence.forward(normed, recur)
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
        self.norm = RmsNorm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attend: Attend,
        aux_layers: Sequence[int] = (),
        recur: Recur | None = None,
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
