"""The `flash_attn_interface` of kernels-community/flash-attn2. diffusers asks it for the `_wrapped` functions too."""

from typing import Any

from offroad.shims import _flash2


def __getattr__(name: str) -> Any:
    return getattr(_flash2, name.removeprefix("_wrapped"))
