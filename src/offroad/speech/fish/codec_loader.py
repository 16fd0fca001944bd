"""Builds the codec's layers from its tensors. The file records no sizes, so they are read from the shapes."""

from collections.abc import Mapping
from itertools import count

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.speech.fish.checkpoint import Mapped
from offroad.speech.fish.codec_layers import (
    Chain,
    Gelu,
    NormedDepthwise,
    ResidualUnit,
    Snake,
    SnakeConv,
    Taps,
    Windowed,
)
from offroad.speech.fish.config import Stack
from offroad.speech.fish.transformer import Transformer

# The same in every checkpoint, and not recorded in it.
_HEAD_DIM, _ROPE_BASE, _EPS, _DILATIONS = 64, 10000, 1e-5, (1, 3, 9)
_STALE_BUFFERS = (".freqs_cis", ".causal_mask")


class Loader:
    """Each method builds a layer for a given count of input channels. On `meta`, it only checks."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        self.unused = {name for name in tensors if not name.endswith(_STALE_BUFFERS)}

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        return tuple(self.take(name, *[None] * rank).shape)

    def take(self, name: str, *shape: int | None) -> Tensor:
        """A size of None may be anything above 0."""
        if name not in self._tensors:
            raise InputError(f"codec.pth lacks the tensor {name}")
        tensor = self._tensors[name]
        if tensor.dim() != len(shape) or any(
            got != (want or max(got, 1)) for got, want in zip(tensor.shape, shape, strict=True)
        ):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise InputError(
                f"in codec.pth, {name} has shape {list(tensor.shape)}, but should have [{wanted}]"
            )
        self.unused.discard(name)
        if self._device.type == "meta":
            return tensor.to("meta").float()
        return (self._tensors.read(name) if isinstance(self._tensors, Mapped) else tensor).float()

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().to(self._device)

    def numbered(self, pattern: str, first: int = 0) -> range:
        """The numbers, from `first`, for which the pattern starts a tensor's name."""
        present = (any(name.startswith(pattern.format(i)) for name in self._tensors) for i in count(first))
        return range(first, first + next(i for i, found in enumerate(present) if not found))

    def weight(self, layer: str, *shape: int | None) -> Tensor:
        """With any weight norm folded in."""
        for magnitude, direction in (
            ("parametrizations.weight.original0", "parametrizations.weight.original1"), ("weight_g", "weight_v"),
        ):  # fmt: skip
            if f"{layer}.{magnitude}" in self._tensors or f"{layer}.{direction}" in self._tensors:
                v = self.take(f"{layer}.{direction}", *shape)
                return v * (
                    self.take(f"{layer}.{magnitude}", len(v), 1, 1) / v.norm(dim=(1, 2), keepdim=True)
                )
        return self.take(f"{layer}.weight", *shape)

    def conv(self, layer: str, inputs: int, outputs: int | None, size: int) -> Taps:
        weight = self.weight(layer, outputs, inputs, size)
        bias = self.take(f"{layer}.bias", len(weight))
        return Taps(self.place(weight.mT), self.place(bias), len(weight))

    def resampler(self, layer: str, inputs: int, outputs: int, taps: int, up: bool) -> tuple[Taps, int]:
        """A strided convolution, transposed if `up`, whose kernel spans `taps` strides. Also gives the stride."""
        weight = self.weight(layer, *((inputs, outputs) if up else (outputs, inputs)), None)
        stride, bias = weight.shape[2] // taps, self.take(f"{layer}.bias", outputs)
        if weight.shape[2] % taps:
            raise InputError(
                f"in codec.pth, the kernel of {layer} must have an even size, not {weight.shape[2]}"
            )
        weight = weight.unflatten(2, (taps, stride))
        matrices = (
            weight.permute(3, 1, 2, 0).flip(2).flatten(0, 1) if up else weight.permute(0, 2, 3, 1).flatten(2)
        )
        return Taps(self.place(matrices), self.place(bias.repeat(stride) if up else bias), outputs), stride

    def snake(self, layer: str, channels: int) -> Snake:
        return Snake(self.place(self.take(f"{layer}.alpha", 1, channels, 1).flatten()))

    def snake_conv(self, unit: str, first: int, channels: int, size: int, dilation: int) -> SnakeConv:
        snake, conv = self.snake(f"{unit}.{first}", channels), f"{unit}.{first + 1}.conv"
        weight, bias = self.weight(conv, channels, channels, size), self.take(f"{conv}.bias", channels)
        return SnakeConv(snake, self.place(weight), self.place(bias), dilation)

    def units(self, block: str, first: int, channels: int) -> list[nn.Module]:
        return [
            ResidualUnit(
                self.snake_conv(f"{block}.{i}.block", 0, channels, 7, dilation),
                self.snake_conv(f"{block}.{i}.block", 2, channels, 1, 1),
            )
            for i, dilation in enumerate(_DILATIONS, first)
        ]

    def convnext(self, layer: str, channels: int) -> Chain:
        vectors = (
            self.take(f"{layer}.{name}", channels)
            for name in ("dwconv.conv.bias", "norm.weight", "norm.bias")
        )
        depthwise = self.weight(f"{layer}.dwconv.conv", channels, 1, 7)[:, 0]
        widen, gamma = (
            self.take(f"{layer}.pwconv1.weight", None, channels),
            self.take(f"{layer}.gamma", channels),
        )
        narrow = self.take(f"{layer}.pwconv2.weight", channels, len(widen)) * gamma[:, None]
        return Chain(
            NormedDepthwise(*map(self.place, (depthwise, *vectors))),
            Taps(
                self.place(widen[:, None]),
                self.place(self.take(f"{layer}.pwconv1.bias", len(widen))),
                len(widen),
            ),
            Gelu(),
            Taps(
                self.place(narrow[:, None]),
                self.place(self.take(f"{layer}.pwconv2.bias", channels) * gamma),
                channels,
            ),
            residual=True,
        )

    def windowed(self, module: str, channels: int, window: int) -> list[nn.Module]:
        """No layer, if the checkpoint has no transformer there."""
        layers = len(self.numbered(module + ".layers.{}."))
        if not layers:
            return []
        heads = max(self.shape(f"{module}.layers.0.attention.wqkv.weight", 2)[0] // (3 * _HEAD_DIM), 1)
        hidden = self.shape(f"{module}.layers.0.feed_forward.w1.weight", 2)[0]
        sizes = Stack(layers, channels, hidden, heads, heads, _HEAD_DIM, _ROPE_BASE, _EPS, qk_norm=False)
        shapes = sizes.shapes(module)

        def source(name: str) -> Tensor:
            name = f"{module}.{name}"
            tensor = self.take(name, *shapes[name])
            for last, branch in (("attention.wo.weight", "attention"), ("feed_forward.w2.weight", "ffn")):
                if name.endswith(last):  # a branch's scale folds into its last matrix
                    tensor = (
                        tensor
                        * self.take(f"{name.removesuffix(last)}{branch}_layer_scale.gamma", channels)[:, None]
                    )
            return self.place(tensor)

        return [Windowed(Transformer(sizes, source, steady=False), window)]
