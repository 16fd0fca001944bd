"""One step of a vocoder's residual block, for float32 CPU tensors that need no gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad import _state
from offroad.ops import _extension

CHANNEL_STEP = 32  # the native kernel takes multiples of this

_kernel = _extension.Kernel("snake_conv")


def snake_conv(
    x: Tensor,
    alpha: Tensor,
    gain: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    dilation: int,
    left: int,
) -> Tensor:
    """conv(x + gain * sin(alpha * x)^2) + residual, on (batch, samples, channels).

    `left` zeros go before the conv's input, and after it as many as keep the length.
    """
    is_native = (
        _extension.module is not None and _state.backend != "portable" and x.shape[2] % CHANNEL_STEP == 0
    )
    if is_native:
        tensors = (None if t is None else t.contiguous() for t in (x, alpha, gain, weight, bias, residual))
        outcome = _kernel.run((*tensors, dilation, left))
        if not isinstance(outcome, tuple):
            raise ValueError(f"snake_conv refuses this call: {outcome or 'its sizes or types do not agree'}")
        y: Tensor = outcome[0]
    else:
        # As an image with channels last, which is the layout that oneDNN works in.
        image = torch.addcmul(x, (x * alpha).sin_().square_(), gain)[:, None].permute(0, 3, 1, 2)
        padding = max(left, dilation * (weight.shape[2] - 1) - left)
        y = F.conv2d(image, weight[:, :, None], bias, 1, (0, padding), (1, dilation))
        y = y[:, :, 0].narrow(2, padding - left, x.shape[1]).mT
        y = y if residual is None else y.add_(residual)
    key = ("snake_conv", "native" if is_native else "portable", "cpu")
    _state.calls[key] = _state.calls.get(key, 0) + 1
    return y
