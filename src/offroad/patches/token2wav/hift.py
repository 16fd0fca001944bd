"""HiFT's residual blocks for CPU inference, channels last. The f0 predictor is left alone: phase sums f0."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.patches.token2wav import eager, probes
from offroad.patches.token2wav.probes import Function

Kinds = set[tuple[int, eager.Kind | None]]


def _snake(layer: Any, x: Tensor, out: Tensor) -> Tensor:
    alpha = layer.alpha.exp() if layer.alpha_logscale else layer.alpha
    torch.mul(x, alpha, out=out).sin_().square_()
    return torch.addcmul(x, out, 1 / (alpha + layer.no_div_by_zero), out=out)


def _conv(layer: Any, x: Tensor) -> Tensor:
    """On (batch, samples, channels). A causal layer is padded at both ends, and one end is cut off."""
    padding = getattr(layer, "causal_padding", layer.padding[0])
    image = x[:, None].permute(0, 3, 1, 2)
    y = F.conv2d(image, layer.weight[:, :, None], layer.bias, 1, (0, padding), (1, layer.dilation[0]))
    return y[:, :, 0, : x.shape[1]].mT


def _stages(block: Any) -> list[tuple[Any, ...]]:
    return list(zip(block.activations1, block.convs1, block.activations2, block.convs2, strict=True))


def _run(block: Any, x: Tensor) -> Tensor:
    x = x.mT.contiguous()
    scratch = torch.empty_like(x)
    for snake, conv, next_snake, next_conv in _stages(block):
        y = _conv(conv, _snake(snake, x, scratch))
        x = _conv(next_conv, _snake(next_snake, y, scratch)).add_(x)
    return x.mT


def _kinds(block: Any) -> Kinds:
    return {(place, eager.kind(layer)) for stage in _stages(block) for place, layer in enumerate(stage)}


def _keeps_length(layer: Any) -> bool:
    reach = layer.dilation[0] * (layer.kernel_size[0] - 1)
    if hasattr(layer, "causal_padding"):
        is_padded = layer.causal_type == "left" and layer.causal_padding == reach
    else:
        is_padded = layer.padding == (reach / 2,) and layer.padding_mode == "zeros"
    return is_padded and layer.stride == (1,) and layer.groups == 1


def residual_block(cls: type, original: Function) -> Function:
    probes.require_parameters(original, "x")

    def compare() -> Kinds:
        kinds: Kinds = set()
        for options in [{}, {"causal": True}][: 1 + ("causal" in inspect.signature(cls).parameters)]:
            block, x = probes.randomised(cls(4, 3, [1, 3], **options)), probes.wave(2, 4, 11)
            probes.require_same(_run(block, x), original(block, x), 1e-4)
            kinds |= _kinds(block)
        return {entry for entry in kinds if entry[1] is not None}

    known = probes.Deferred(cls, "forward", compare)

    @functools.wraps(original)
    def forward(self: Any, x: Tensor) -> Any:
        is_ours = (
            eager.is_cpu_inference(x)
            and x.dim() == 3
            and _kinds(self) <= (known() or set())
            and all(map(_keeps_length, (*self.convs1, *self.convs2)))
        )
        return _run(self, x) if is_ours else original(self, x)

    return forward


def casting_mel(original: Function) -> Function:
    @functools.wraps(original)
    def vocode(self: Any, speech_feat: Tensor, *args: Any, **kwargs: Any) -> Any:
        if speech_feat.dtype in (torch.float16, torch.bfloat16) and self.conv_pre.bias.dtype == torch.float32:
            speech_feat = speech_feat.float()
        return original(self, speech_feat, *args, **kwargs)

    return vocode
