"""The names by which a program asks for CUTLASS for Blackwell."""

from offroad.shims.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase):
    NAME = "cutlass-blackwellF@offroad"


class BwOp(AttentionBwOpBase):
    NAME = "cutlass-blackwellB@offroad"
