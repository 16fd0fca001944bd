"""The names by which a program asks for CUTLASS."""

from offroad.shims.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF@offroad"


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB@offroad"
