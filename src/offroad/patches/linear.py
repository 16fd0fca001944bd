"""Sends `nn.Linear` on the CPU through the linear op, wherever that is faster than torch.

This loads while torch does, so it asks nothing of torch until a layer runs.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

# TorchScript compiles torch's source for `forward`, and looks its names up here.
import torch.nn.functional as F
from torch import Tensor

from offroad import _state
from offroad.hooks.ledger import Patch, Skip

_LEAST_PRODUCTS = 1 << 17  # below this, the checks cost more than the kernel saves


@functools.cache
def _routing() -> Callable[[Tensor, Tensor, Tensor | None], Tensor | None]:
    return import_module("offroad.patches._linear").by_the_op


def _forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    if getattr(original, "__module__", None) != _MODULE:
        raise Skip("another package has replaced it")

    @functools.wraps(original)
    def forward(self: Any, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if (
            type(input) is Tensor
            and input.is_cpu
            and _state.fast_linear
            and not (torch.compiler.is_compiling() or torch._C._is_tracing())
            and type(weight) in (torch.nn.Parameter, Tensor)
            and weight.ndim == 2
            and input.numel() * weight.shape[0] >= _LEAST_PRODUCTS
            and (output := _routing()(input, weight, bias)) is not None
        ):
            return output
        return F.linear(input, weight, bias)

    return forward


_MODULE = "torch.nn.modules.linear"


def rows(module: str) -> list[Patch]:
    reason = "offroad's linear op on the CPU, where it is faster; --no-fast-linear turns this off"
    return [Patch(module, "Linear.forward", _forward, reason, ("input",))]
