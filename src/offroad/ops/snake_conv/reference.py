"""snake_conv, a tap at a time, in float64."""

from torch import Tensor
from torch.nn import functional

from offroad.ops.snake_conv.call import Call


def run(call: Call) -> tuple[Tensor]:
    x, weight = call.x.double(), call.weight.double()
    reach = call.dilation * (weight.shape[2] - 1)
    padded = functional.pad(x + call.gain * (x * call.alpha).sin() ** 2, (0, 0, call.left, reach - call.left))
    y = x.new_zeros(x.shape)
    for tap in range(weight.shape[2]):
        y = y + padded.narrow(1, tap * call.dilation, x.shape[1]) @ weight[:, :, tap].T
    return (y + sum(term for term in (call.bias, call.residual) if term is not None),)
