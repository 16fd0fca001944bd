"""One snake_conv call, and its rules. csrc/snake_conv/bind.cpp reads the fields by position, with the same rules."""

from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import Checks

CHANNEL_STEP = 32
_MOST_DILATION = 1 << 20


class Call(NamedTuple):
    x: Tensor  # (batch, samples, channels)
    alpha: Tensor
    gain: Tensor
    weight: Tensor  # (channels, channels, taps)
    bias: Tensor | None = None
    residual: Tensor | None = None
    dilation: int = 1
    left: int = 0
    names: str = ""


def empty_results(call: Call) -> tuple[Tensor]:
    return (call.x.new_empty(call.x.shape),)


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    check.shape("x", ["batch", "samples", "channels"])
    channels = call.x.shape[2]
    check.that(
        call.x.numel() > 0 and channels % CHANNEL_STEP == 0,
        f"{{x}} must not be empty, and its channels must be a multiple of {CHANNEL_STEP}",
    )
    for field in ("alpha", "gain", "bias"):
        check.shape(field, [channels])
    check.shape("weight", [channels, channels, "taps"])
    check.shape("residual", call.x.shape)
    for field in ("x", "alpha", "gain", "weight", "bias", "residual"):
        check.dtype(field, [torch.float32])
        if (value := getattr(call, field)) is not None:
            check.that(value.is_contiguous(), f"{{{field}}} must be contiguous")
    check.that(0 < call.dilation <= _MOST_DILATION, f"{{dilation}} must be from 1 to {_MOST_DILATION}")
    reach = call.dilation * (call.weight.shape[2] - 1)
    check.that(0 <= call.left <= reach, f"{{left}} must be from 0 to the reach of {{weight}}, {reach}")
