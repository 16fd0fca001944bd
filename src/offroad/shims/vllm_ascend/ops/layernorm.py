"""The gated norm of vllm-ascend's own layers."""

from offroad.shims._gated_norm import LayerNormFn

__all__ = ["LayerNormFn"]
