"""Cross entropy from logits."""

from offroad.shims.fla.modules._losses import FusedCrossEntropyLoss, cross_entropy_loss

__all__ = ["FusedCrossEntropyLoss", "cross_entropy_loss"]
