"""snake_conv in torch, for any device."""

import torch
from torch import Tensor
from torch.nn import functional

from offroad.ops.snake_conv.call import Call


def run(call: Call) -> tuple[Tensor]:
    x = call.x
    # As an image with channels last, which is the layout that oneDNN works in.
    image = torch.addcmul(x, (x * call.alpha).sin_().square_(), call.gain)[:, None].permute(0, 3, 1, 2)
    padding = max(call.left, call.dilation * (call.weight.shape[2] - 1) - call.left)
    y = functional.conv2d(image, call.weight[:, :, None], call.bias, 1, (0, padding), (1, call.dilation))
    y = y[:, :, 0].narrow(2, padding - call.left, x.shape[1]).mT.contiguous()
    return (y if call.residual is None else y.add_(call.residual),)
