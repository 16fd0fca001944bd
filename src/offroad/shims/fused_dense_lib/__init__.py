"""The compiled module of flash-attn's `csrc/fused_dense_lib`. `heuristic` only chooses among cuBLAS's kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.ops._modes import plain_torch
from offroad.shims._extension import check_shape, training_only

KERNELS = ["linear_act_forward"]
__all__ = ["bias_act_linear_dgrad_bgrad", "linear_act_forward", "linear_bias_wgrad"]

bias_act_linear_dgrad_bgrad = training_only("bias_act_linear_dgrad_bgrad")
linear_bias_wgrad = training_only("linear_bias_wgrad")


def linear_act_forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, is_gelu: bool, save_pre_act: bool, heuristic: int
) -> list[Tensor]:
    """GELU is the tanh form. What is saved of a ReLU is one bit for each output."""
    check_shape("input", input, "rows", "in_features")
    check_shape("weight", weight, "out_features", input.shape[1])
    check_shape("bias", bias, len(weight))
    with plain_torch(input.device.type):
        before = F.linear(input, weight, bias)
    out = F.gelu(before, approximate="tanh") if is_gelu else before.relu()
    if not save_pre_act:
        return [out]
    if is_gelu:
        return [out, before]
    count = len(weight) // 8
    bits = (before[:, : 8 * count] > 0).unflatten(1, (count, 8))
    return [out, (bits * 2 ** torch.arange(8, device=input.device)).sum(2).to(torch.uint8)]
