"""HiFT's residual blocks for CPU inference, channels last. The f0 predictor is left alone: phase sums f0."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from offroad.ops.snake_conv import snake_conv
from offroad.ops.snake_conv.call import CHANNEL_STEP
from offroad.patches.token2wav import eager, probes
from offroad.patches.token2wav.probes import Function

Kinds = set[tuple[int, eager.Kind | None]]


def _step(snake: Any, conv: Any, x: Tensor, residual: Tensor | None) -> Tensor:
    alpha = snake.alpha.exp() if snake.alpha_logscale else snake.alpha
    gain, left = 1 / (alpha + snake.no_div_by_zero), getattr(conv, "causal_padding", conv.padding[0])
    return snake_conv(x, alpha, gain, conv.weight, conv.bias, residual, conv.dilation[0], left)


def _stages(block: Any) -> list[tuple[Any, ...]]:
    return list(zip(block.activations1, block.convs1, block.activations2, block.convs2, strict=True))


def _run(block: Any, x: Tensor) -> Tensor:
    x = x.mT.contiguous()
    for snake, conv, next_snake, next_conv in _stages(block):
        x = _step(next_snake, next_conv, _step(snake, conv, x, None), x)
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
            block = probes.randomised(cls(CHANNEL_STEP, 3, [1, 3], **options))
            x = probes.wave(2, CHANNEL_STEP, 11)
            probes.require_same(_run(block, x), original(block, x), 1e-4)
            kinds |= _kinds(block)
        return {entry for entry in kinds if entry[1] is not None}

    known = probes.Deferred(cls, "forward", compare)

    @functools.wraps(original)
    def forward(self: Any, x: Tensor) -> Any:
        is_ours = (
            eager.is_cpu_inference(x)
            and x.dim() == 3
            and x.numel() > 0
            and x.shape[1] % CHANNEL_STEP == 0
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
