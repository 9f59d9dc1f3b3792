"""An EAGLE-3 head (Li et al., 2025): one decoder layer that drafts from the target's hidden states.

Slot t takes the target's states at position t with token t+1, at position t, and proposes token t+2. Each
further draft token takes the head's own output and the token just proposed, one position on.
"""

import torch
from torch import Tensor, nn

from alh.engine.models.config import DraftConfig, ModelConfig
from alh.engine.models.layers import Attend, Mlp, RmsNorm, Rotary, SelfAttention, embedding


class EagleHead(nn.Module):
    d2t: Tensor  # what to add to a draft id to get the target's

    def __init__(self, draft: DraftConfig, target: ModelConfig) -> None:
        super().__init__()
        self.config = config = draft.layer
        self.aux_layers = draft.aux_layers
        self.norm_before_residual = draft.norm_before_residual
        self.rotary = Rotary(config)
        self.embed_tokens = embedding(config)
        self.fc = nn.Linear(len(self.aux_layers) * target.hidden_size, config.hidden_size, bias=False)
        self.input_layernorm = RmsNorm(config)
        self.hidden_norm = RmsNorm(config)
        self.self_attn = SelfAttention(config, 0, 2 * config.hidden_size)
        self.post_attention_layernorm = RmsNorm(config)
        self.mlp = Mlp(config)
        self.norm = RmsNorm(config)
        self.lm_head = nn.Linear(config.hidden_size, draft.draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(draft.draft_vocab_size, dtype=torch.int64))

    def combine(self, aux: Tensor) -> Tensor:
        """The target's auxiliary states, as `forward` takes them."""
        return self.fc.forward(aux)

    def forward(self, token_ids: Tensor, positions: Tensor, hidden: Tensor, attend: Attend) -> Tensor:
        """The hidden state before the final norm. `attend` is called once, as layer 0."""
        normed = self.hidden_norm.forward(hidden)
        both = torch.cat((self.input_layernorm.forward(self.embed_tokens.forward(token_ids)), normed), -1)
        residual = normed if self.norm_before_residual else hidden
        hidden = residual + self.self_attn.forward(both, self.rotary.forward(positions), attend)
        return hidden + self.mlp.forward(self.post_attention_layernorm.forward(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the draft's own vocabulary."""
        return self.lm_head.forward(self.norm.forward(hidden))

    def propose(self, hidden: Tensor) -> Tensor:
        """The likeliest tokens, as ids of the target's vocabulary."""
        draft_ids = self.logits(hidden).argmax(-1)
        return draft_ids + self.d2t[draft_ids]
