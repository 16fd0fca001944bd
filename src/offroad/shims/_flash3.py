"""FlashAttention 3's private functions, and the operators of its compiled module.

`num_splits`, `pack_gqa`, `sm_margin`, `deterministic` and `scheduler_metadata` only tune a GPU launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.catalog import versions
from offroad.ops.attention import attention
from offroad.shims._common import check_out, overwrite
from offroad.shims._flash import NAMES, check_attention_out, descales, empty_plan, fa3_results, merge
from offroad.shims._flash_backward import differentiate
from offroad.shims._operators import Operator, Operators

_NAMES = f"{NAMES} cache_rows=kv_batch_idx cu_seqlens_new=cu_seqlens_k_new rotary_offsets=seqlens_rotary"
OLDER_KEYWORDS = ("out", "causal", "window_size")


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # Early betas had fewer arguments. Their scale would land on a descale, which is read for fp8 alone.
    if isinstance(softmax_scale, bool) or any(
        isinstance(each, int | float) for each in (q_descale, k_descale, v_descale)
    ):
        raise InputError(
            "q_descale, k_descale and v_descale must be tensors, and softmax_scale a number: this call has the "
            "arguments of an early beta of FlashAttention 3, whose order offroad does not support"
        )
    if out_ is not None:
        check_attention_out(out_, q, v)
    # Upstream reads each of these only beside the argument that it describes.
    out, lse = attention(
        q, k, v, scale=softmax_scale, causal=causal, window=(window_size_left, window_size_right),
        chunk=attention_chunk, softcap=softcap, qv=qv, cu_seqlens_q=cu_seqlens_q, seqlens_q=seqused_q,
        max_seqlen_q=None if cu_seqlens_q is None else max_seqlen_q, cu_seqlens_k=cu_seqlens_k,
        seqlens_k=seqused_k, max_seqlen_k=None if cu_seqlens_k is None else max_seqlen_k,
        leftpad_k=leftpad_k, cache_rows=kv_batch_idx, page_table=page_table, k_new=k_new, v_new=v_new,
        cu_seqlens_new=None if k_new is None else cu_seqlens_k_new, rotary_cos=rotary_cos,
        rotary_sin=rotary_sin, rotary_offsets=None if rotary_cos is None else seqlens_rotary,
        rotary_interleaved=rotary_interleaved, return_lse=True, _names=_NAMES,
        **descales(q, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return fa3_results(out if out_ is None else overwrite(out_, out), lse, v)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # upstream's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    attend = functools.partial(
        attention, scale=softmax_scale, causal=is_causal, window=(window_size_left, window_size_right),
        softcap=softcap, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqlens_q=sequed_q,
        seqlens_k=sequed_k, max_seqlen_q=None if cu_seqlens_q is None else max_seqlen_q,
        max_seqlen_k=None if cu_seqlens_k is None else max_seqlen_k, _names=NAMES,
    )  # fmt: skip
    return differentiate(attend, dout, (q, k, v), out, softmax_lse, (dq, dk, dv))


def _in_either_form(current: Callable[..., Any], window_at: int, renamed: dict[str, str]) -> Any:
    """The betas took the window as one pair, and had other names for some arguments."""

    @functools.wraps(current)
    def either(*args: Any, **kwargs: Any) -> Any:
        is_beta = versions.is_before("flash-attn-3", 3, 0)
        if len(args) > window_at and isinstance(args[window_at], tuple | list):
            args, is_beta = (*args[:window_at], *args[window_at], *args[window_at + 1 :]), True
        if "window_size" in kwargs:
            kwargs["window_size_left"], kwargs["window_size_right"] = kwargs.pop("window_size")
            is_beta = True
        kwargs = {renamed.get(name, name): value for name, value in kwargs.items()}
        if current is forward or not is_beta:
            return current(*args, **kwargs)
        given = dict(zip(current.__code__.co_varnames, args, strict=False)) | kwargs
        for part in "qkv":
            if given.get(f"d{part}") is None:
                given[f"d{part}"] = torch.empty_like(given[part])
        return given["dq"], given["dk"], given["dv"], current(**given)

    return either


_flash_attn_forward = _in_either_form(forward, 25, {"out": "out_"})
_flash_attn_backward = _in_either_form(backward, 17, {"causal": "is_causal"})


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge attention over disjoint sets of keys: (splits, batch, tokens, heads, dim) and its LSE."""
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise InputError(
            "out_partial must have shape (splits, batch, tokens, heads, dim), and lse_partial the same "
            f"without dim, not {tuple(out_partial.shape)} and {tuple(lse_partial.shape)}"
        )
    dtype = out_dtype or out_partial.dtype
    if out is not None:
        check_out("out", out, out_partial.shape[1:], dtype, out_partial.device)
    merged, lse = merge(out_partial, lse_partial.float())
    return merged.to(dtype) if out is None else overwrite(out, merged), lse


def _bwd(*args: Any) -> tuple[Tensor, ...]:
    """The operator takes the three gradients before the layout, and returns four scratch tensors too."""
    row_sums = backward(*args[:6], *args[9:15], *args[6:9], *args[15:])
    return row_sums, *(row_sums.new_empty(0) for _ in range(4))


def _optional(names: str) -> str:
    return ", ".join(f"Tensor? {name}=None" for name in names.split())


_LONGEST = "int? max_seqlen_q=None, int? max_seqlen_k=None"
_MASK = "bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
_TUNING = "int num_splits=0, bool? pack_gqa=None, int sm_margin=0"
_FWD = (
    "(Tensor q, Tensor k, Tensor v, Tensor(k_new!)? k_new=None, Tensor(v_new!)? v_new=None, Tensor? q_v=None, "
    f"Tensor(out!)? out=None, {_optional('cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k')}, "
    f"{_LONGEST}, {_optional('page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary')}, "
    f"{_optional('q_descale k_descale v_descale')}, float? softmax_scale=None, {_MASK}, int attention_chunk=0, "
    f"float softcap=0., bool is_rotary_interleaved=False, Tensor? scheduler_metadata=None, {_TUNING}) "
    "-> (Tensor(out!), Tensor, Tensor, Tensor)"
)
_BWD = (
    "(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, Tensor(dq!)? dq=None, "
    "Tensor(dk!)? dk=None, Tensor(dv!)? dv=None, "
    f"{_optional('cu_seqlens_q cu_seqlens_k seqused_q seqused_k')}, {_LONGEST}, float? softmax_scale=None, "
    f"{_MASK}, float softcap=0., bool deterministic=False, int sm_margin=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_COMBINE = (
    "(Tensor out_partial, Tensor lse_partial, Tensor(out!)? out=None, ScalarType? out_dtype=None) "
    "-> (Tensor(out!), Tensor)"
)
_PLAN = (
    "(int batch_size, int max_seqlen_q, int max_seqlen_k, int num_heads, int num_heads_k, int headdim, "
    "int headdim_v, ScalarType qkv_dtype, Tensor seqused_k, "
    f"{_optional('cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q leftpad_k')}, int? page_size=None, "
    f"int max_seqlen_k_new=0, {_MASK}, int attention_chunk=0, bool has_softcap=False, {_TUNING}) -> Tensor"
)

OPERATORS = Operators(
    flash_attn_3={
        "fwd": Operator(forward, _FWD),
        "bwd": Operator(_bwd, _BWD),
        "fwd_combine": Operator(flash_attn_combine, _COMBINE),
        "get_scheduler_metadata": Operator(lambda *args: empty_plan(args[8]), _PLAN),
        "_flash_attn_forward": Operator(forward),
        "_flash_attn_backward": Operator(backward, writes=("dq", "dk", "dv")),
    }
)
