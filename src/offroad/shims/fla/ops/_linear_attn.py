"""Linear attention without a decay. With `normalize`, a state is a pair, whose second part is the keys' sum."""

from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import check_out, overwrite
from offroad.shims._sequences import Sequences
from offroad.shims.fla.ops._gla import fused_recurrent_simple_gla


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Any]:
    is_pair = normalize and isinstance(initial_state, tuple)
    state, earlier = initial_state if is_pair else (initial_state, None)
    if not normalize:
        return fused_recurrent_simple_gla(
            q, k, v, None, None, scale, state, output_final_state, reverse, False, cu_seqlens, out
        )
    if out is not None:
        check_out("out", out, v.shape, q.dtype, v.device)
    y, state = fused_recurrent_simple_gla(
        q.float(), k, v, None, None, scale, state, output_final_state, reverse, cu_seqlens=cu_seqlens
    )
    sequences = Sequences(k, cu_seqlens)
    keys = sequences.cumsum(k.float(), reverse=reverse)
    if earlier is not None:
        if earlier.shape != (shape := (len(sequences), 1, *k.shape[2:])):
            raise InputError(f"initial_state[1] must have shape {shape}, not {tuple(earlier.shape)}")
        earlier = earlier[:, 0]
        keys = keys + sequences.for_each_token(earlier)
    weights = (q * keys).sum(3, keepdim=True) * (q.shape[3] ** -0.5 if scale is None else scale)
    total = (sequences.first if reverse else sequences.last)(keys, earlier)
    y = (y / (weights + 1e-10)).to(q.dtype)
    return y if out is None else overwrite(out, y), (state, total[:, None])


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Any]:
    return fused_recurrent_linear_attn(
        q, k, v, scale, initial_state, output_final_state, False, normalize, cu_seqlens
    )


fused_chunk_linear_attn = chunk_linear_attn
