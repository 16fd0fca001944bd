"""The names by which a program asks for FlashAttention 2."""

from offroad.shims.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase

__all__ = ["BwOp", "FwOp"]


class FwOp(AttentionFwOpBase):
    NAME = "fa2F@offroad"


class BwOp(AttentionBwOpBase):
    NAME = "fa2B@offroad"
