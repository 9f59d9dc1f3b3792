"""From the target's logits to tokens: top-k and top-p, the random draw, and the verification of drafts."""
