"""A diffusion transformer's step between branches: add to the residual, take its layer norm, scale and shift."""

import torch
from torch import Tensor

from offroad.ops.norm import norm
from offroad.shims._common import check_out, overwrite, refuse
from offroad.shims.flashinfer._tensors import check

_Pair = tuple[Tensor, Tensor]


def _refuse_blocks(
    nvfp4: bool, mxfp8: bool, factor: Tensor | None, input_factor: Tensor | None, sf_out: Tensor | None
) -> None:
    refuse(
        use_nvfp4=nvfp4,
        use_mxfp8=mxfp8,
        global_scaling_factor=factor,
        input_global_scaling_factor=input_factor,
        sf_out=sf_out,
    )


def _term(name: str, x: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    check("input", input, ["batch", "tokens", "dim"])
    check(name, x, input.shape, device=input.device)
    if bias is None:
        return x.float()
    check(f"{name}_bias", bias, None, device=input.device)
    check(f"{name}_bias", bias.flatten(), input.shape[2:])
    return x.float() + bias.flatten()


def _finished(
    input: Tensor, total: Tensor, normed: Tensor, residual_out: Tensor | None, norm_out: Tensor | None
) -> _Pair:
    for name, out in (("residual_out", residual_out), ("norm_out", norm_out)):
        if out is not None:
            check_out(name, out, input.shape, input.dtype, input.device)
    return (
        total.to(input.dtype, copy=True) if residual_out is None else overwrite(residual_out, total),
        normed.to(input.dtype) if norm_out is None else overwrite(norm_out, normed),
    )


def _modulated(total: Tensor, scale: Tensor, shift: Tensor, epsilon: float) -> Tensor:
    return torch.addcmul(shift, norm(total, kind="layer", eps=epsilon, _names="eps=epsilon")[0], 1 + scale)


def fused_dit_gate_residual_layernorm_gamma_beta(
    input: Tensor,
    residual: Tensor,
    gate: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    gate_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> _Pair:
    _refuse_blocks(use_nvfp4, use_mxfp8, global_scaling_factor, input_global_scaling_factor, sf_out)
    total = _term("residual", residual, None, input) + input * _term("gate", gate, gate_bias, input)
    normed, _ = norm(
        total, gamma, beta, kind="layer", eps=epsilon, _names="weight=gamma bias=beta eps=epsilon"
    )
    return _finished(input, total, normed, residual_out, norm_out)


def fused_dit_gate_residual_layernorm_scale_shift(
    input: Tensor,
    residual: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    gate_bias: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> _Pair:
    _refuse_blocks(use_nvfp4, use_mxfp8, global_scaling_factor, input_global_scaling_factor, sf_out)
    total = _term("residual", residual, None, input) + input * _term("gate", gate, gate_bias, input)
    scale, shift = _term("scale", scale, scale_bias, input), _term("shift", shift, shift_bias, input)
    return _finished(input, total, _modulated(total, scale, shift, epsilon), residual_out, norm_out)


def fused_dit_residual_layernorm_scale_shift(
    input: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    residual: Tensor | None = None,
    scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None,
    epsilon: float = 1e-6,
    use_nvfp4: bool = False,
    use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    sf_out: Tensor | None = None,
) -> _Pair:
    _refuse_blocks(use_nvfp4, use_mxfp8, global_scaling_factor, input_global_scaling_factor, sf_out)
    scale, shift = _term("scale", scale, scale_bias, input), _term("shift", shift, shift_bias, input)
    total = input.float() if residual is None else _term("residual", residual, None, input) + input
    return _finished(input, total, _modulated(total, scale, shift, epsilon), residual_out, norm_out)
