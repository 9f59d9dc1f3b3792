"""Stands in for the hardware and the model's code. Import it before anything else of vLLM's."""

import dataclasses
import sys
from unittest import mock

import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class NeutralPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 80 << 30

    @classmethod
    def get_device_name(cls, device_id=0):
        return "none"


vllm.platforms._current_platform = NeutralPlatform()
# Older releases import these at start, for features that no scenario uses.
for module in ("gguf", "gguf.constants", "gguf.quants", "diskcache"):
    sys.modules.setdefault(module, mock.MagicMock(__spec__=None))

from vllm.model_executor.models import registry  # noqa: E402


def describe_as_plain_decoder(architecture, _model):
    """vLLM would import the model's class, and with it compiled kernels, to ask it these things."""
    facts = {field.name: False for field in dataclasses.fields(registry._ModelInfo)}
    known = {
        "architecture": architecture,
        "is_text_generation_model": True,
        "attn_type": "decoder",
        "default_pooling_type": "LAST",
        "default_seq_pooling_type": "LAST",
        "default_tok_pooling_type": "ALL",
        "score_type": "bi-encoder",
        "supported_video_pruning_methods": (),
        "speculator_config_class": None,
    }
    return registry._ModelInfo(**{name: known.get(name, value) for name, value in facts.items()})


registry._try_inspect_model_cls = describe_as_plain_decoder
