"""The compiled module of flash-attn's `csrc/xentropy`."""

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import INTEGERS
from offroad.shims._extension import check_shape, training_only

KERNELS = ["forward"]
__all__ = ["backward", "forward"]

backward = training_only("xentropy_cuda_lib.backward")


def forward(input: Tensor, labels: Tensor, smoothing: float, total_classes: int = -1) -> list[Tensor]:
    """Each row's loss and its log-sum-exp, in fp32. A label that is no class of `input` adds only its smoothing."""
    check_shape("input", input, "rows", "classes")
    check_shape("labels", labels, len(input))
    if labels.dtype not in INTEGERS:
        raise InputError(f"labels must be integers, not {labels.dtype}")
    if not (classes := input.shape[1]):
        raise InputError("input has no classes")
    logits = input.float()
    lse = logits.logsumexp(1)
    chosen = logits.gather(1, labels.long().clamp(0, classes - 1)[:, None])[:, 0]
    losses = torch.where((labels >= 0) & (labels < classes), lse - chosen, 0)
    if smoothing:
        uniform = lse - logits.sum(1) / (total_classes if total_classes > 0 else classes)
        losses = uniform * smoothing + losses * (1 - smoothing)
    return [losses, lse]
