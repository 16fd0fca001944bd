"""The names by which a program asks for FlashAttention 3."""

from offroad.shims.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp", "FwOp_KVSplit"]


class FwOp(AttentionFwOpBase):
    NAME = "fa3F@offroad"


class BwOp(AttentionBwOpBase):
    NAME = "fa3B@offroad"


class FwOp_KVSplit(FwOp):
    NAME = "fa3F_splitKV@offroad"
