"""FlashAttention 3."""

from offroad.shims._common import version_getter

__all__ = ["__version__"]

__getattr__ = version_getter("flash-attn-3")
