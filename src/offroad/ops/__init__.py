"""The canonical ops. Each is the function of the same name in its package; see docs/ops.md.

from offroad.ops.attention import attention
"""

from importlib import import_module
from types import ModuleType

__all__ = ["attention", "conv1d", "delta_rule", "linear", "norm", "rotary", "ssm"]

# The packages that hold an `_op`, a `reference` and `cases`.
_CHECKED = [*__all__, "delta_rule.prepare", "snake_conv"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
