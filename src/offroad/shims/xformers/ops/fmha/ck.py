"""The names by which a program asks for AMD's Composable Kernel."""

from offroad.shims.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase):
    NAME = "ckF@offroad"


class BwOp(AttentionBwOpBase):
    NAME = "ckB@offroad"
