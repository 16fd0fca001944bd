"""Gated linear attention: the state decays and gains outer(k, v), and nothing is erased."""

from functools import partial
from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import check_out, overwrite
from offroad.shims._conv import check_rank
from offroad.shims._linear_attention import accumulate
from offroad.shims._sequences import Sequences
from offroad.shims.fla.ops._chunk_states import run_chunked
from offroad.shims.fla.ops._naive import naive_parallel_simple_gla
from offroad.shims.fla.ops.gated_delta_rule import _options

OLDER_KEYWORDS = _options.OLDER_KEYWORDS


def _run(
    inputs: tuple[Any, ...], reverse: bool, out: Tensor | None, cu_seqlens: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The inputs are q, k, v, and the decays for each head, key channel and value channel."""
    check_rank("v", v := inputs[2], 4, "batch, tokens, heads, dim")
    if out is not None:
        check_out("out", out, v.shape, inputs[0].dtype, v.device)
    sequences = Sequences(v, cu_seqlens) if reverse else None
    if sequences is not None:
        inputs = tuple(x if x is None else sequences.reversed(x) for x in inputs)
    q, k, v, g, gk, gv = inputs
    y, state = accumulate(
        q, k, v, g, g_key=gk, g_value=gv, cu_seqlens=cu_seqlens, _names=_options.NAMES, **options
    )
    y = y if sequences is None else sequences.reversed(y)
    return y if out is None else overwrite(out, y), state


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    return _run(
        (q, k, v, None, gk, gv), reverse, out, cu_seqlens, scale=scale, state=initial_state,
        return_state=output_final_state, state_v_first=_options.is_v_first(state_v_first, kwargs),
    )  # fmt: skip


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    run = partial(fused_recurrent_gla, scale=scale, state_v_first=state_v_first, **kwargs)
    # Upstream shortens its chunks for a short input, which is one chunk either way.
    return run_chunked(
        run,
        (q, k, v, g),
        initial_state,
        output_final_state,
        cu_seqlens,
        64 if return_intermediate_states else None,
    )


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    return fused_recurrent_simple_gla(
        q,
        k,
        v,
        g,
        g_gamma,
        scale,
        initial_state,
        output_final_state,
        False,
        state_v_first,
        cu_seqlens,
        **kwargs,
    )


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The log decay is `g`, for each token and head, or `g_gamma`, for each head."""
    if g_gamma is not None:
        if g is not None or g_gamma.shape != v.shape[2:3]:
            raise InputError(f"g_gamma must have shape {tuple(v.shape[2:3])}, and cannot be combined with g")
        g = g_gamma.expand(v.shape[:3])
    return _run(
        (q, k, v, g, None, None), reverse, out, cu_seqlens, scale=scale, state=initial_state,
        return_state=output_final_state, state_v_first=_options.is_v_first(state_v_first, kwargs),
    )  # fmt: skip


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    return chunk_simple_gla(q, k, v, g, g_gamma, scale, initial_state, output_final_state, False, cu_seqlens)


def parallel_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The second result is each head's weights of the tokens."""
    if output_attentions and cu_seqlens is not None:
        raise InputError("output_attentions cannot be combined with cu_seqlens")
    _options.check_layout(kwargs)
    out, _ = chunk_simple_gla(q, k, v, g, scale=scale, cu_seqlens=cu_seqlens)
    return out, naive_parallel_simple_gla(q, k, v, g, scale)[1] if output_attentions else None
