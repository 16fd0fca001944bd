"""apex's own rule for autocast."""

from typing import Any

import torch
from torch import Tensor


def lowered(*tensors: Tensor | None) -> tuple[Any, ...]:
    """Under CUDA's autocast its norms run in half precision, where torch's run in fp32."""
    if not torch.is_autocast_enabled("cuda"):
        return tensors
    dtype = torch.get_autocast_dtype("cuda")
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 else x
        for x in tensors
    )
