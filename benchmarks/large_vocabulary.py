"""Writes a target and an EAGLE-3 head with random weights and a large vocabulary, to FOLDER/{target,draft}.

    python benchmarks/large_vocabulary.py FOLDER [--vocabulary N]

Each is one layer of the canary's shape, so the sampler's share of a step is as large as it can be.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from alh.canary import pair_paths
from alh.engine.models import EagleHead, Llama
from alh.engine.models.checkpoint import unfused_tensors
from alh.engine.models.config import parse_draft, parse_target

QWEN_VOCABULARY = 151_936


def write_pair(folder, vocabulary=QWEN_VOCABULARY):
    torch.manual_seed(0)
    canary_target, canary_draft = pair_paths("canary")
    shape = {"vocab_size": vocabulary, "num_hidden_layers": 1}
    target_config = read_json(canary_target / "config.json") | shape
    draft_config = read_json(canary_draft / "config.json") | shape
    draft_config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] = [0, 1]
    target = Llama(parse_target(target_config))
    head = EagleHead(parse_draft(draft_config, target.config), target.config)
    for name, model, config in (("target", target, target_config), ("draft", head, draft_config)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))
        torch.nn.init.normal_(model.embed_tokens.weight)
        tensors = {key: tensor.clone() for key, tensor in unfused_tensors(model).items()}
        save_file(tensors, folder / name / "model.safetensors")
    tokenizer = read_json(canary_target / "tokenizer.json")
    tokens = tokenizer["model"]["vocab"]
    tokens.update({f"w{token}": token for token in range(len(tokens), vocabulary)})
    (folder / "target" / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(canary_target / "tokenizer_config.json", folder / "target")


def read_json(path):
    return json.loads(path.read_bytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vocabulary", type=int, default=QWEN_VOCABULARY)
    args = parser.parse_args()
    write_pair(args.folder, args.vocabulary)
