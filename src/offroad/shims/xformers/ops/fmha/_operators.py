"""The attention operators that xformers adds to `torch.ops`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.ops.attention import attention
from offroad.shims import _flash3
from offroad.shims._biased import biased_attention, biased_lse
from offroad.shims._common import refuse
from offroad.shims._flash import NAMES, fa2_lse, refuse_dropout
from offroad.shims._flash2_older import padded_lse
from offroad.shims._operators import Operator, Operators
from offroad.shims._top_left import top_left_attention
from offroad.shims.xformers.ops.fmha._attention import memory_efficient_attention, merge_attentions
from offroad.shims.xformers.ops.fmha._masks import BOTTOM_RIGHT, TOP_LEFT, AttentionBias


def _flash_fwd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p: float,
    softmax_scale: float,
    is_causal: bool,
    window_left: int,
    window_right: int,
    return_softmax: bool,
    block_tables: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    refuse_dropout(p)
    refuse(return_softmax=bool(return_softmax))
    is_packed = cu_seqlens_q is not None
    out, lse = attention(
        query, key, value, scale=softmax_scale, causal=is_causal, window=(window_left, window_right),
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqlens_k=seqused_k, page_table=block_tables,
        max_seqlen_q=max_seqlen_q if is_packed else None, max_seqlen_k=max_seqlen_k if is_packed else None,
        return_lse=True, _names=f"{NAMES} q=query k=key v=value page_table=block_tables",
    )  # fmt: skip
    return out, fa2_lse(lse), query.new_zeros(2, dtype=torch.int64)


def _flash3_fwd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p: float,
    softmax_scale: float,
    is_causal: bool,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    descale_v: Tensor | None = None,
    block_table: Tensor | None = None,
    use_kvsplit: bool = False,
    window_left: int = -1,
    window_right: int = -1,
) -> tuple[Tensor, Tensor]:
    refuse_dropout(p)
    return _flash3.forward(
        query, key, value, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k if block_table is None else None,
        seqused_k=seqused_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, page_table=block_table,
        leftpad_k=leftpad_k, q_descale=descale_q, k_descale=descale_k, v_descale=descale_v,
        softmax_scale=softmax_scale, causal=is_causal, window_size_left=window_left,
        window_size_right=window_right,
    )[:2]  # fmt: skip


def _flash3_bwd(
    grads_share_storage: bool,
    dout: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    is_causal: bool,
    window_left: int,
    window_right: int,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_empty(x.shape) for x in (query, key, value))
    _flash3.backward(
        dout, query, key, value, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, None, None, max_seqlen_q,
        max_seqlen_k, dq, dk, dv, softmax_scale, is_causal, window_left, window_right,
    )  # fmt: skip
    return dq, dk, dv


def _flash_bwd(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """It has FlashAttention 3's arguments, with dropout's two among them."""
    *layout, p, softmax_scale, is_causal, window_left, window_right, _rng_state = args
    refuse_dropout(p)
    return _flash3_bwd(*layout, softmax_scale, is_causal, window_left, window_right)  # type: ignore[call-arg]


_FLASH_BWD = (
    "(bool grads_share_storage, Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor lse, "
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, float p, "
    "float softmax_scale, bool is_causal, SymInt window_left, SymInt window_right, Tensor? rng_state) "
    "-> (Tensor, Tensor, Tensor)"
)


def _cutlass_fwd(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None, max_seqlen_q: int | None, max_seqlen_k: int | None, dropout_p: float,
    custom_mask_type: int, compute_log_sumexp: bool, scale: float | None, seqlen_k: Tensor | None,
    window_size: int | None,
) -> tuple[Any, ...]:  # fmt: skip
    """Releases up to 0.0.28 have it. Its LSE has a row for each sequence, padded to a multiple of 32."""
    refuse_dropout(dropout_p)
    mask = AttentionBias()
    mask.corner, mask._window_size = (None, TOP_LEFT, BOTTOM_RIGHT)[custom_mask_type], window_size
    refuse(**{"window_size without a causal mask": bool(window_size) and mask.corner is None})
    needs_matrix = bias is not None or (bool(window_size) and mask.corner == TOP_LEFT)
    kernel: Any = top_left_attention if mask.corner == TOP_LEFT else attention
    options = {"scale": scale, "causal": mask.corner is not None, "window": ((window_size or 0) - 1, -1)}
    if cu_seqlens_q is not None:
        refuse(**{"bias or a top-left window_size with cu_seqlens_q": needs_matrix})
        refuse(**{"seqlen_k with a top-left mask": seqlen_k is not None and mask.corner == TOP_LEFT})
        out, lse = kernel(
            q[0], k[0], v[0], cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
            seqlens_k=seqlen_k, return_lse=True, **options,
        )  # fmt: skip
        longest = max_seqlen_q or q.shape[1], max_seqlen_k or k.shape[1]
        out, lse = out[None], padded_lse(lse, cu_seqlens_q, longest[0])
    else:
        refuse(seqlen_k=seqlen_k)
        longest = q.shape[1], k.shape[1]
        if needs_matrix:
            bias = mask._block(*longest, q.dtype, q.device) + (0 if bias is None else bias)
            out, lse = biased_attention(q, k, v, bias, 0.0, scale), biased_lse(q, k, bias, scale)
        else:
            out, lse = kernel(q, k, v, return_lse=True, **options)
    lse = torch.nn.functional.pad(lse, (0, -longest[0] % 32), value=torch.inf)
    seed, offset = (torch.zeros((), dtype=torch.int64) for _ in range(2))
    return out, lse if compute_log_sumexp else lse[..., :0], seed, offset, *longest


_CUTLASS_FWD = (
    "(Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "int? max_seqlen_q, int? max_seqlen_k, float dropout_p, int custom_mask_type, bool compute_log_sumexp=False, "
    "*, float? scale=None, Tensor? seqlen_k=None, int? window_size=None) -> (Tensor output, Tensor logsumexp, "
    "Tensor philox_seed, Tensor philox_offset, SymInt max_seqlen_batch_q, SymInt max_seqlen_batch_k)"
)


def _merge(
    attn_split: Sequence[Tensor], lse_split: Sequence[Tensor], write_lse: bool, output_dtype: torch.dtype | None,
    B: int, M: int, G: int, H: int, Kq: int,
) -> list[Tensor]:  # fmt: skip
    """Each part is (B, G, H, M, Kq)."""
    parts = [part.permute(0, 3, 1, 2, 4) for part in attn_split]
    return [x for x in merge_attentions(parts, lse_split, write_lse, output_dtype) if x is not None]


_FORWARD = "(Tensor q, Tensor k, Tensor v, Tensor? b=None, float? p=0., float? scale=None) -> Tensor"

OPERATORS = Operators(
    xformer={"memory_efficient_attention_forward": Operator(memory_efficient_attention, _FORWARD)},
    xformers={
        "efficient_attention_forward_cutlass": Operator(_cutlass_fwd, _CUTLASS_FWD),
        "fmha_merge_attentions_varargs": Operator(_merge),
    },
    xformers_flash={"flash_fwd": Operator(_flash_fwd), "flash_bwd": Operator(_flash_bwd, _FLASH_BWD)},
    xformers_flash3={"flash_fwd": Operator(_flash3_fwd), "flash_bwd": Operator(_flash3_bwd)},
)
