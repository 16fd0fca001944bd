"""The gated norm that vllm-ascend gives vLLM."""

from offroad.shims._gated_norm import LayerNormFn

__all__ = ["LayerNormFn"]
