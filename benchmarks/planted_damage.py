"""Damages the cached blocks of a running vLLM, in its target's layers or in its drafter's, for alh to find.

Start vLLM with VLLM_SERVER_DEV_MODE=1, this folder's parent on PYTHONPATH, and
`--worker-extension-cls benchmarks.planted_damage.Planter`. Then, during a soak:

    python -m benchmarks.planted_damage URL target|draft SHARE
"""

import json
import sys
import urllib.request
from typing import Any

_TIMEOUT_S = 60


class Planter:
    vllm_config: Any  # of the worker that this is mixed into

    def plant_damage(self, side: str, share: str) -> list[str]:
        """Gives that share of the cached vectors the values of others. Returns the layers' names."""
        import torch

        layers = self.vllm_config.compilation_config.static_forward_context
        depth = self.vllm_config.model_config.hf_config.num_hidden_layers
        # The drafter's layers are made after the target's.
        names = list(layers)[:depth] if side == "target" else list(layers)[depth:]
        with torch.inference_mode():
            for name in names:
                cache = layers[name].kv_cache
                is_used = cache.abs().sum(dim=-1) > 0
                vectors = cache[is_used]
                is_hit = torch.rand(len(vectors), device=cache.device) < float(share)
                others = vectors[torch.randperm(len(vectors), device=cache.device)]
                cache[is_used] = torch.where(is_hit[:, None], others, vectors)
        return names


def main(url: str, side: str, share: str) -> None:
    body = json.dumps({"method": "plant_damage", "args": [side, share]}).encode()
    request = urllib.request.Request(f"{url}/collective_rpc", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
        print(response.read().decode())


if __name__ == "__main__":
    main(*sys.argv[1:])
