"""xformers' choice of a kernel. Every choice runs the same one here."""

from offroad.shims.xformers.ops.fmha import flash
from offroad.shims.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase, Inputs

__all__ = [
    "_dispatch_bw",
    "_dispatch_fw",
    "_dispatch_fw_priority_list",
    "_get_use_fa3",
    "_set_use_fa3",
    "fa3_available",
]

_settings = {"use_fa3": True}


def _set_use_fa3(use_flash_attention3: bool) -> None:
    _settings["use_fa3"] = use_flash_attention3


def _get_use_fa3() -> bool:
    return _settings["use_fa3"]


def fa3_available() -> bool:
    return True


def _dispatch_fw_priority_list(inp: Inputs, needs_gradient: bool) -> list[type[AttentionFwOpBase]]:
    return [flash.FwOp]


def _dispatch_fw(inp: Inputs, needs_gradient: bool) -> type[AttentionFwOpBase]:
    return flash.FwOp


def _dispatch_bw(inp: Inputs, varlen_lse_packed: bool | None = None) -> type[AttentionBwOpBase]:
    return flash.BwOp
