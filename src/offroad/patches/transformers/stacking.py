"""Experts are stacked into fresh memory as they load. On huge pages, it fills sooner and streams faster."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from offroad.base import options
from offroad.base.patching import Patch, applying
from offroad.ops import _pages


class _JoiningOnHugePages(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.stack, torch.cat) and args and args[0] and "out" not in kwargs:
            parts = args[0]
            is_plain = all(type(x) is Tensor and x.is_cpu and x.layout is torch.strided for x in parts)
            if is_plain and all(
                x.dtype is parts[0].dtype and not (x.requires_grad or x.is_quantized) for x in parts
            ):
                room = _pages.advised(parts[0].new_empty(sum(map(Tensor.numel, parts))))
                return func(*args, **kwargs, out=room.resize_(0))
        return func(*args, **kwargs)


def _convert(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def convert(*args: Any, **kwargs: Any) -> Any:
        if not options.fast_linear:
            return original(*args, **kwargs)
        with _JoiningOnHugePages():
            return original(*args, **kwargs)

    return convert


_REASON = "weights that are joined as they load get huge pages; --no-speedups turns this off"

apply = applying(
    lambda module: [
        Patch(module, f"{name}.convert", _convert, _REASON, optional=True)
        for name in ("MergeModulelist", "Concatenate")
    ]
)
