"""The codec's layers, on fp32 rows of (time, channels).

All are causal. Each keeps what it needs of the past in `carried`, a dict that belongs to one stream, so a
signal may come in pieces of any length.
"""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.ops.conv1d import conv1d
from offroad.ops.linear import linear
from offroad.ops.norm import norm
from offroad.ops.snake_conv import snake_conv
from offroad.ops.snake_conv.call import CHANNEL_STEP
from offroad.speech.fish.transformer import Transformer, rope_table

Carried = dict[nn.Module, Any]


class Chain(nn.Module):
    def __init__(self, *layers: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.layers, self.residual = nn.ModuleList(layers), residual

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        y = x
        for layer in self.layers:
            y = layer(y, carried)
        return x + y if self.residual else y


def _after_its_past(layer: nn.Module, x: Tensor, lag: int, carried: Carried) -> Tensor:
    """x, with the `lag` rows that came before it."""
    if lag:
        x = torch.cat([carried[layer] if layer in carried else x.new_zeros(lag, x.shape[1]), x])
        carried[layer] = x[-lag:].clone()
    return x


class Taps(nn.Module):
    """A convolution as one product with overlapping rows.

    With a stride, a row is that many time steps side by side: of the input, or for a transposed
    convolution, of the output.
    """

    def __init__(self, taps: Tensor, bias: Tensor, channels: int) -> None:
        """`taps` is (outputs, taps, inputs), oldest first."""
        super().__init__()
        self.weight, self.bias, self.channels = taps.flatten(1), bias, channels
        _, self.size, self.inputs = taps.shape

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        x = _after_its_past(self, x.reshape(-1, self.inputs), self.size - 1, carried)
        windows = x.unfold(0, self.size, 1).mT.flatten(1)
        return linear(windows, self.weight, self.bias).view(-1, self.channels)


class Snake(nn.Module):
    def __init__(self, alpha: Tensor) -> None:
        super().__init__()
        self.alpha, self.inverse = alpha, 1 / (alpha + 1e-9)

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        return torch.addcmul(x, (x * self.alpha).sin_().square_(), self.inverse)


class SnakeConv(nn.Module):
    """Snake, a dilated convolution with weight (channels, channels, taps), and any residual."""

    def __init__(self, snake: Snake, weight: Tensor, bias: Tensor, dilation: int) -> None:
        super().__init__()
        self.snake, self.weight, self.bias, self.dilation = snake, weight, bias, dilation
        self.lag = (weight.shape[2] - 1) * dilation

    def forward(self, x: Tensor, carried: Carried, residual: Tensor | None = None) -> Tensor:
        # The fused kernel transforms the weight on each call, which only a long piece repays.
        is_fused = x.is_cpu and x.shape[1] % CHANNEL_STEP == 0 and x.shape[0] >= x.shape[1] + self.lag
        x = _after_its_past(self, x, self.lag, carried)  # Snake keeps zeros as they are
        if is_fused:
            return snake_conv(
                x[None], self.snake.alpha, self.snake.inverse, self.weight, self.bias,
                None if residual is None else residual[None], self.dilation, self.lag,
            )[0, self.lag :]  # fmt: skip
        windows = self.snake(x, carried).unfold(0, self.lag + 1, 1)[..., :: self.dilation]
        y = linear(windows.flatten(1), self.weight.flatten(1), self.bias)
        return y if residual is None else y.add_(residual)


class ResidualUnit(nn.Module):
    def __init__(self, dilated: SnakeConv, pointwise: SnakeConv) -> None:
        super().__init__()
        self.dilated, self.pointwise = dilated, pointwise

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        return self.pointwise(self.dilated(x, carried), carried, x)


class NormedDepthwise(nn.Module):
    """A depthwise convolution, then a layer norm."""

    def __init__(self, weight: Tensor, bias: Tensor, norm_weight: Tensor, norm_bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias, self.norm_weight, self.norm_bias = weight, bias, norm_weight, norm_bias

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        y, carried[self] = conv1d(
            x.T[None], self.weight, self.bias, state=carried.get(self), return_state=True
        )
        return norm(y[0].T, self.norm_weight, self.norm_bias, kind="layer", eps=1e-6)[0]


class Gelu(nn.Module):
    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        return nn.functional.gelu(x)


class Windowed(nn.Module):
    """A transformer in which a position sees the last `window`, itself included."""

    def __init__(self, transformer: Transformer, window: int) -> None:
        super().__init__()
        self.transformer, self.window = transformer, window

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        position, old = carried.get(self, (0, ()))
        count, sizes, held = x.shape[0], self.transformer.sizes, min(position, self.window - 1)
        caches = self.transformer.new_caches(1, held + count, x.dtype)
        for pair, earlier in zip(caches, old, strict=False):
            for cache, values in zip(pair, earlier, strict=True):
                cache[:, :held] = values[:, values.shape[1] - held :]
        carried[self] = position + count, caches

        # Rounded tables are not the same after a shift, so they follow the absolute position.
        table = rope_table(
            torch.arange(position, position + count, device="cpu"), sizes.head_dim, sizes.rope_base
        )
        cos, sin = (part.float().to(x.device) for part in table)
        return self.transformer(
            x[None], caches, seqlens_k=held, window=(self.window - 1, 0), rotary_cos=cos, rotary_sin=sin,
            rotary_offsets=x.new_zeros(1, dtype=torch.int32),
        )[0]  # fmt: skip
