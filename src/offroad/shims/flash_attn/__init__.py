"""FlashAttention 2."""

from typing import Any

from offroad.shims._common import version_getter
from offroad.shims.flash_attn import flash_attn_interface

KERNELS = flash_attn_interface.PUBLIC
__all__ = ["__version__", "flash_attn_interface", *KERNELS]  # noqa: PLE0604


def __getattr__(name: str) -> Any:
    return getattr(flash_attn_interface, name) if name in KERNELS else version_getter("flash-attn")(name)
