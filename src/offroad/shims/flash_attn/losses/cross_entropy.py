"""FlashAttention's cross-entropy layer."""

from offroad.shims._cross_entropy import CrossEntropyLoss

__all__ = ["CrossEntropyLoss"]
