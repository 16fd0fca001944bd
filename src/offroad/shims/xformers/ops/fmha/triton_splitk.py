"""The names by which a program asks for the Triton kernel that splits the keys."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor

from offroad.shims.xformers.ops.fmha.common import AttentionFwOpBase, Inputs

_NAMED = (1, 2, 4, 8, 16, 32, 64, 128)
__all__ = ["FwOp", "FwOp_Map", "InputsFp8", *(f"FwOp_S{splits}" for splits in _NAMED)]  # noqa: PLE0604


@dataclass
class InputsFp8(Inputs):
    """Its keys and values are fp8, four in each int32."""

    k_fp8_scale_shift: Tensor | None = None
    v_fp8_scale_shift: Tensor | None = None


class FwOp(AttentionFwOpBase):
    NAME = "triton_splitKF@offroad"
    SPLIT_K: int | None = None
    NUM_GROUPS = 1

    @classmethod
    @cache
    def get_operator(cls, splitk: int, **tuning: object) -> type[AttentionFwOpBase]:
        return type(f"FwOp_S{splitk}", (cls,), {"NAME": f"{cls.NAME}:{splitk}", "SPLIT_K": splitk})


FwOp_Map = {splits: FwOp.get_operator(splits) for splits in sorted((*_NAMED, 48, 72, 80, 96, 112))}
globals().update({f"FwOp_S{splits}": FwOp_Map[splits] for splits in _NAMED})
