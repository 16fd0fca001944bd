"""FlashAttention's cross-entropy kernel."""

from offroad.shims._cross_entropy import cross_entropy_loss

__all__ = KERNELS = ["cross_entropy_loss"]
