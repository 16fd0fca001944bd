"""The codec's layers, on fp32 rows of (time, channels).

All are causal. Each keeps what it needs of the past in `carried`, a dict that belongs to one stream, so a
signal may come in pieces of any length.
"""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.ops.conv1d import conv1d
from offroad.ops.norm import norm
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


class Taps(nn.Module):
    """A convolution as a sum of products with shifted rows.

    With a stride, a row is that many time steps side by side: of the input, or for a transposed
    convolution, of the output.
    """

    def __init__(self, taps: Tensor, bias: Tensor, channels: int, dilation: int = 1) -> None:
        """`taps` is (taps, outputs, inputs), oldest first."""
        super().__init__()
        self.taps, self.bias, self.channels, self.dilation = list(taps.mT), bias, channels, dilation
        self.lag = (len(taps) - 1) * dilation

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        x = x.reshape(-1, self.taps[0].shape[0])
        count = x.shape[0]
        if self.lag:
            x = torch.cat([carried[self] if self in carried else x.new_zeros(self.lag, x.shape[1]), x])
            carried[self] = x[count:].clone()
        y = torch.addmm(self.bias, x[:count], self.taps[0])
        for i, tap in enumerate(self.taps[1:], 1):
            y.addmm_(x[i * self.dilation : i * self.dilation + count], tap)
        return y.view(-1, self.channels)


class Snake(nn.Module):
    def __init__(self, alpha: Tensor) -> None:
        super().__init__()
        self.alpha, self.inverse = alpha, 1 / (alpha + 1e-9)

    def forward(self, x: Tensor, carried: Carried) -> Tensor:
        return torch.addcmul(x, (x * self.alpha).sin_().square_(), self.inverse)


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
