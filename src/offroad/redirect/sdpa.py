"""Answers a program that insists on one of torch's CUDA attention kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.library import Library
from torch.nn import attention

from offroad.redirect import target
from offroad.redirect.swaps import Function, Swaps

REASON = "a choice among CUDA's attention kernels gets one that the device has"


def _choose(original: Function) -> Function:
    def choose(backends: Any, *args: Any, **kwargs: Any) -> None:
        kinds = attention.SDPBackend
        if target.claimed and kinds.MATH not in backends:
            backends = list(dict.fromkeys([*backends, kinds.FLASH_ATTENTION, kinds.MATH]))
        original(backends, *args, **kwargs)

    return choose


def _keep_math(original: Function) -> Function:
    return lambda enabled: original(enabled or target.claimed)


# Sequence-parallel programs call the next two operators directly, since they return the LSE.
def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    from offroad.ops.attention import attention as attend  # too slow to import with torch

    if dropout_p or return_debug_mask:
        raise NotImplementedError("offroad's attention has no dropout_p and no return_debug_mask")
    # Like ours, this operator aligns a causal mask with the last keys.
    out, lse = attend(
        *(x.detach().transpose(1, 2) for x in (q, k, v)), scale=scale, causal=is_causal, return_lse=True
    )
    return out.transpose(1, 2), lse, None, None, q.shape[2], k.shape[2], *_no_random_state(), q.new_empty(0)


def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q.contiguous(), k.contiguous(), v.contiguous(), dropout_p, is_causal, attn_mask=attn_bias, scale=scale
    )
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf)  # CUDA's comes in whole tiles
    return out, lse if compute_log_sumexp else lse[..., :0], *_no_random_state()


def _no_random_state() -> tuple[Tensor, ...]:
    return torch.zeros(2, dtype=torch.int64).unbind()


def patch(swaps: Swaps) -> None:
    def start() -> None:
        torch.backends.cuda.enable_math_sdp(True)  # the program may have turned it off already
        if target.kind() == "cpu":
            library = Library("aten", "IMPL")
            library.impl("_scaled_dot_product_flash_attention", _flash, "CPU")
            library.impl("_scaled_dot_product_efficient_attention", _efficient, "CPU")
            swaps.on_undo(library._destroy)

    swaps.wrap(attention, "_sdpa_kernel", _choose)
    swaps.wrap(torch.backends.cuda, "enable_math_sdp", _keep_math)
    target.on_claim.append(start)
