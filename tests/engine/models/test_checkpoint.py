"""The models against the formulas, written out slowly from a checkpoint's own tensors; and bad checkpoints."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import silu

from alh.engine.models import load_draft, load_target
from alh.errors import UsageError

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 12, 4, 2, 8, 20
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
}
HEAD_CONFIG = CONFIG | {
    "num_hidden_layers": 1,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
}
TOKENS, POSITIONS = torch.tensor([3, 1, 4, 1, 5]), torch.tensor([0, 1, 2, 30, 70])
FREQUENCIES = [1, 0.1, 0.01, 0.001]  # of the default theta, 10,000


def random(*shape):
    return torch.randn(shape) / 2


def layer_tensors(prefix, input_size=HIDDEN):
    return {
        f"{prefix}.{name}.weight": random(*shape)
        for name, shape in {
            "input_layernorm": [HIDDEN],
            "post_attention_layernorm": [HIDDEN],
            "self_attn.q_proj": [HEADS * HEAD_DIM, input_size],
            "self_attn.k_proj": [KV_HEADS * HEAD_DIM, input_size],
            "self_attn.v_proj": [KV_HEADS * HEAD_DIM, input_size],
            "self_attn.o_proj": [HIDDEN, HEADS * HEAD_DIM],
            "mlp.gate_proj": [16, HIDDEN],
            "mlp.up_proj": [16, HIDDEN],
            "mlp.down_proj": [HIDDEN, 16],
        }.items()
    }


def target_tensors(depth=2):
    torch.manual_seed(0)
    tensors = {name: random(VOCAB, HIDDEN) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    for index in range(depth):
        tensors |= layer_tensors(f"model.layers.{index}")
    return tensors | {"model.norm.weight": random(HIDDEN)}


def head_tensors(prefix="midlayer"):
    own = {"fc.weight": random(HIDDEN, 3 * HIDDEN), "norm.weight": random(HIDDEN)}
    return own | layer_tensors(prefix, 2 * HIDDEN) | {f"{prefix}.hidden_norm.weight": random(HIDDEN)}


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(tensors, folder / "model.safetensors")
    return folder


def attend(layer, queries, keys, values):
    future = torch.ones(len(keys), len(keys), dtype=torch.bool).triu(1)
    heads = []
    for head in range(HEADS):
        shared = head // (HEADS // KV_HEADS)
        scores = queries[:, head] @ keys[:, shared].T / math.sqrt(HEAD_DIM)
        heads.append(scores.masked_fill(future, -math.inf).softmax(-1) @ values[:, shared])
    return torch.stack(heads, 1)


def norm(tensors, name, hidden):
    return hidden / (hidden.square().mean(-1, keepdim=True) + 1e-6).sqrt() * tensors[f"{name}.weight"]


def linear(tensors, name, hidden):
    return hidden @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)


def layer(tensors, prefix, residual, normed, frequencies=FREQUENCIES):
    def rotate(heads):
        angles = POSITIONS[:, None, None] * torch.tensor(frequencies)
        turned = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((turned.real, turned.imag), -1)

    q, k, v = (
        linear(tensors, f"{prefix}.self_attn.{part}_proj", normed).unflatten(1, (-1, HEAD_DIM))
        for part in "qkv"
    )
    hidden = residual + linear(
        tensors, f"{prefix}.self_attn.o_proj", attend(0, rotate(q), rotate(k), v).flatten(1)
    )
    normed = norm(tensors, f"{prefix}.post_attention_layernorm", hidden)
    gate, up = (linear(tensors, f"{prefix}.mlp.{part}_proj", normed) for part in ("gate", "up"))
    return hidden + linear(tensors, f"{prefix}.mlp.down_proj", silu(gate) * up)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_computes(folder, tensors, frequencies=FREQUENCIES):
    streams = [tensors["model.embed_tokens.weight"][TOKENS]]
    for prefix in ("model.layers.0", "model.layers.1"):
        normed = norm(tensors, f"{prefix}.input_layernorm", streams[-1])
        streams.append(layer(tensors, prefix, streams[-1], normed, frequencies))
    target = load_target(folder)
    hidden, aux = target(TOKENS, POSITIONS, attend, (0, 1))
    assert_close(aux, torch.cat(streams[:2], 1))
    assert_close(target.logits(hidden), linear(tensors, "lm_head", norm(tensors, "model.norm", streams[-1])))


LLAMA3 = {
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 40 * math.pi,
}


@pytest.mark.parametrize(
    ("settings", "frequencies"),
    [
        ({"rope_scaling": None}, FREQUENCIES),
        ({"rope_theta": 16}, [1, 1 / 2, 1 / 4, 1 / 8]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 16}}, [1, 1 / 2, 1 / 4, 1 / 8]),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, [0.5, 0.05, 0.005, 0.0005]),
        # The second feature turns twice in the original context, so it is a third kept and two thirds slowed.
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, [1, 0.1 / 3 + 0.2 / 24, 0.01 / 8, 0.001 / 8]),
    ],
)
def test_rope_settings(tmp_path, settings, frequencies):
    tensors = target_tensors()
    assert_computes(write(tmp_path, CONFIG | settings, tensors), tensors, frequencies)


def test_tied_embeddings(tmp_path):
    tensors = target_tensors()
    del tensors["lm_head.weight"]
    write(tmp_path, CONFIG | {"tie_word_embeddings": True}, tensors)
    assert_computes(tmp_path, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})


def test_biases(tmp_path):
    tensors = target_tensors()
    tensors |= {
        name.replace("weight", "bias"): random(len(tensors[name])) for name in tensors if "proj" in name
    }
    assert_computes(write(tmp_path, CONFIG | {"attention_bias": True, "mlp_bias": True}, tensors), tensors)


def test_shards_are_those_that_the_index_names(tmp_path):
    tensors = target_tensors()
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    save_file({"other": random(1)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_computes(write(tmp_path, CONFIG, None), tensors)


def test_a_half_precision_pickle_with_old_rotary_buffers(tmp_path):
    tensors = {name: tensor.half() for name, tensor in target_tensors().items()}
    torch.save(
        tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": random(4)}, tmp_path / "pytorch_model.bin"
    )
    assert_computes(write(tmp_path, CONFIG, None), {name: tensor.float() for name, tensor in tensors.items()})


@pytest.mark.parametrize("speculators", [False, True])
def test_heads(tmp_path, speculators):
    """One head borrows all that it can from the target. The other has its own, in the `speculators` layout."""
    borrowed = target_tensors()
    target = load_target(write(tmp_path / "target", CONFIG, borrowed))
    prefix = "layers.0" if speculators else "midlayer"
    config, tensors, target_ids = HEAD_CONFIG, head_tensors(prefix), torch.arange(VOCAB)
    if speculators:
        target_ids = torch.tensor([2, 3, 7, 19])
        tensors["d2t"] = target_ids - torch.arange(4)
        tensors |= {"embed_tokens.weight": random(VOCAB, HIDDEN), "lm_head.weight": random(4, HIDDEN)}
        config = {"transformer_layer_config": config, "draft_vocab_size": 4, "norm_before_residual": True}
        config |= HEAD_CONFIG["eagle_config"]
    head = load_draft(write(tmp_path / "draft", config, tensors), target)
    aux = random(len(TOKENS), 3 * HIDDEN)
    found = head(TOKENS, POSITIONS, head.combine(aux), attend)

    tensors = {name.removeprefix("model."): tensor for name, tensor in borrowed.items()} | tensors
    hidden = linear(tensors, "fc", aux)
    normed = norm(tensors, f"{prefix}.hidden_norm", hidden)
    embedded = norm(tensors, f"{prefix}.input_layernorm", tensors["embed_tokens.weight"][TOKENS])
    hidden = layer(tensors, prefix, normed if speculators else hidden, torch.cat((embedded, normed), 1))
    assert_close(found, hidden)
    assert head.propose(found).equal(
        target_ids[linear(tensors, "lm_head", norm(tensors, "norm", hidden)).argmax(1)]
    )


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"sliding_window": 16}, (None, None)),
        ({"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}, (16, None)),
        ({"sliding_window": [16, 64], "layer_types": ["sliding_attention"] * 2}, (16, 64)),
    ],
)
def test_windows(tmp_path, settings, windows):
    assert load_target(write(tmp_path, CONFIG | settings, target_tensors())).config.windows == windows


def test_default_auxiliary_layers(tmp_path):
    target = load_target(write(tmp_path / "target", CONFIG | {"num_hidden_layers": 8}, target_tensors(8)))
    head = load_draft(write(tmp_path / "draft", CONFIG | {"num_hidden_layers": 1}, head_tensors()), target)
    assert head.aux_layers == (2, 4, 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "qwen3"}, "'qwen3'.*Llama models only"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "an EAGLE-3 head, not a target"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "'yarn' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "`factor` is missing"),
        ({"rope_scaling": 8}, "wrong type"),
        ({"hidden_size": None}, "`hidden_size` is missing"),
        ({"hidden_size": "12"}, "`hidden_size` must be a positive number"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"num_key_value_heads": 4}, r"k_proj.weight` has shape \[16, 12\].*\[32, 12\]"),
        ({"num_hidden_layers": 3}, "lack `layers.2"),
        ({"num_hidden_layers": 1}, "hold `layers.1"),
        ({"layer_types": ["full_attention"]}, "1 entries for 2 layers"),
        ({"layer_types": ["full_attention", "mamba"]}, "'mamba' is not supported"),
        ({"layer_types": ["sliding_attention"] * 2}, "`sliding_window` is missing"),
        ({"sliding_window": [16, None]}, "a size for each sliding layer"),
        ({"layer_types": ["recurrent"] * 2}, "`state_size` is missing"),
    ],
)
def test_unsupported_targets(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        load_target(write(tmp_path, CONFIG | settings, target_tensors()))


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"num_hidden_layers": 2}, {}, "one layer, not 2"),
        ({"vocab_size": 21}, {}, "vocabulary of 21, but the target has 20"),
        ({"eagle_config": {}}, {}, "set `eagle_aux_hidden_state_layer_ids`"),
        ({"norm_before_fc": True}, {}, "`norm_before_fc` is not supported"),
        ({"draft_vocab_size": 4}, {"lm_head.weight": torch.ones(4, HIDDEN)}, "lack `d2t`"),
        ({}, {"d2t": torch.arange(VOCAB)}, "must hold offsets"),
    ],
)
def test_unsupported_heads(tmp_path, settings, tensors, message):
    target = load_target(write(tmp_path / "target", CONFIG, target_tensors()))
    with pytest.raises(UsageError, match=message):
        load_draft(write(tmp_path / "draft", HEAD_CONFIG | settings, head_tensors() | tensors), target)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no weights"),
        ({"config.json": "{"}, "config.json: Expecting"),
        ({"config.json": "[]"}, "expected a JSON object"),
        ({"model.safetensors": "version 1"}, "Git LFS pointer"),
        ({"pytorch_model.bin": "version 1"}, "Git LFS pointer"),
        ({"model.safetensors.index.json": '{"weight_map": {"a": "gone.safetensors"}}'}, "gone.safetensors"),
    ],
)
def test_unreadable_files(tmp_path, files, message):
    write(tmp_path, CONFIG, None)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        load_target(tmp_path)


def test_a_hub_name_is_not_downloaded(tmp_path):
    with pytest.raises(UsageError, match="a local checkpoint folder"):
        load_target(tmp_path / "org" / "model")
