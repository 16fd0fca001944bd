"""One step of a vocoder's residual block. It is private: only the vocoder patches and the speech codec use it."""

from torch import Tensor

from offroad.ops._dispatch import Op
from offroad.ops.snake_conv import native, portable
from offroad.ops.snake_conv.call import Call, check_shapes, empty_results

_op = Op(
    name="snake_conv",
    call_type=Call,
    outputs=1,
    check_shapes=check_shapes,
    empty_results=empty_results,
    portable=portable.run,
    native=native.kernel,
)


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
    """conv(x + gain * sin(alpha * x)^2) + residual, on float32 (batch, samples, channels).

    `left` zeros go before the conv's input, and after it as many as keep the length.
    """
    bias, residual = (None if each is None else each.contiguous() for each in (bias, residual))
    x, alpha, gain, weight = (each.contiguous() for each in (x, alpha, gain, weight))
    return _op(Call(x, alpha, gain, weight, bias, residual, dilation, left))[0]
