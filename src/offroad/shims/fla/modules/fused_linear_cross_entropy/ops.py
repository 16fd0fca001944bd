"""Cross entropy from the inputs of the last linear layer."""

from offroad.shims.fla.modules._losses import FusedLinearCrossEntropyLoss, fused_linear_cross_entropy_loss

__all__ = ["FusedLinearCrossEntropyLoss", "fused_linear_cross_entropy_loss"]
