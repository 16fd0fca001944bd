"""The names by which a program asks for AMD's kernel that splits the keys."""

from offroad.shims.xformers.ops.fmha import triton_splitk

_NAMED = (1, 2, 4, 8, 16, 32, 64, 128)
__all__ = ["FwOp", *(f"FwOp_S{splits}" for splits in _NAMED)]  # noqa: PLE0604


class FwOp(triton_splitk.FwOp):
    NAME = "ck_splitKF@offroad"


globals().update({f"FwOp_S{splits}": FwOp.get_operator(splits) for splits in _NAMED})
