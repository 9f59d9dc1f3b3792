"""What each engine does in its own way. A gateway may hide which one it is, so alh reads every dialect's
metrics and counts from any server. Only what alh asks or advises depends on recognising the engine."""

from alh.server.dialects.dialect import Dialect
from alh.server.dialects.llama_cpp import LlamaCpp
from alh.server.dialects.sglang import Sglang
from alh.server.dialects.tensorrt_llm import TensorRtLlm
from alh.server.dialects.unknown import Unknown
from alh.server.dialects.vllm import Vllm

__all__ = ["DIALECTS", "Dialect", "Unknown", "Vllm"]

DIALECTS: tuple[Dialect, ...] = (Vllm(), Sglang(), TensorRtLlm(), LlamaCpp())
