"""Mamba-3: a scan by the trapezoid rule, whose keys and queries turn by angles that add up along a sequence.

With a = exp(ADT) and t = sigmoid(Trap), a state S becomes a * S + DT * ((1 - t) * a * kv' + t * kv), where kv is
this token's outer(v, k), summed over its ranks, and kv' is the last token's.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.ops._checks import Checks
from offroad.shims._linear_attention import accumulate
from offroad.shims._sequences import Sequences


class Call(NamedTuple):
    """The form with ranks. The plain one has a rank of 1, and no MIMO weights."""

    Q: Tensor
    K: Tensor
    V: Tensor
    ADT: Tensor
    DT: Tensor
    Trap: Tensor
    Q_bias: Tensor
    K_bias: Tensor
    Angles: Tensor
    D: Tensor | None = None
    Z: Tensor | None = None
    angle_state: Tensor | None = None
    ssm_state: Tensor | None = None
    k_state: Tensor | None = None
    v_state: Tensor | None = None
    MIMO_V: Tensor | None = None
    MIMO_Z: Tensor | None = None
    MIMO_Out: Tensor | None = None
    names: str = ""


def _check(call: Call, cu_seqlens: Tensor | None) -> Sequences:
    check = Checks(call)
    check.tensors()
    check.shape("Q", ["batch", "tokens", "rank", "groups", "state size"])
    batch, tokens, rank, groups, size = call.Q.shape
    check.shape("K", call.Q.shape)
    check.shape("V", [batch, tokens, "heads", "dim"])
    heads, dim = call.V.shape[2:]
    check.that(
        groups and heads % groups == 0, f"the {groups} groups of Q do not divide the {heads} heads of V"
    )
    check.shape("Angles", [batch, tokens, heads, "angles"])
    angles = call.Angles.shape[3]
    check.that(size % 2 == 0 and 2 * angles <= size, f"Q's last axis must be even, and at least {2 * angles}")
    count = len(sequences := Sequences(call.V, cu_seqlens))
    for fields, shape in (
        ("ADT DT Trap", (batch, heads, tokens)), ("Q_bias K_bias", (heads, rank, size)), ("D", (heads,)),
        ("Z", call.V.shape), ("MIMO_V MIMO_Z MIMO_Out", (heads, rank, dim)), ("v_state", (count, heads, dim)),
        ("angle_state", (count, heads, angles)), ("ssm_state", (count, heads, dim, size)),
        ("k_state", (count, rank, heads, size)),
    ):  # fmt: skip
        for field in fields.split():
            check.shape(field, shape)
    states = ("angle_state", "ssm_state", "k_state", "v_state")
    for field in states:
        check.needs(field, *states)
    return sequences


def turned(x: Tensor, angles: Tensor, pairwise: bool) -> Tensor:
    """Item i pairs with its neighbour, or else with item i of the other half. Pairs beyond the angles stay."""
    angles = F.pad(angles, (0, x.shape[-1] // 2 - angles.shape[-1]))
    a, b = (x[..., ::2], x[..., 1::2]) if pairwise else x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if pairwise else -2).flatten(-2)


def turn_of(angles: Tensor, dt: Tensor) -> Tensor:
    return angles.float().tanh() * math.pi * dt.float()[..., None]


def by_rank(x: Tensor, weights: Tensor | None) -> Tensor:
    """From (..., heads, dim) and (heads, rank, dim) to fp32 (..., rank, heads, dim)."""
    x = x.float().unsqueeze(-3)
    return x if weights is None else x * weights.transpose(0, 1)


def scan(
    sequences: Sequences,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    dt: Tensor,
    share: Tensor,
    states: tuple[Tensor, Tensor, Tensor] | None,
) -> tuple[Tensor, Any]:
    """q, k and v are (batch, tokens, rank, heads, ...); `states` are S, and the last token's k and v.

    It runs as linear attention over the ranks, in which a token's kv enters at once with the weight that
    the next token would add. Each token's own result is then corrected for that.
    """
    rank, now, late = q.shape[2], share * dt, (1 - share) * dt
    whole, state = now + sequences.following(late), None
    if states is not None:
        owed = torch.einsum("nrhk,nrhv->nhvk", states[1].float(), states[2])
        state = states[0].float() + owed * sequences.first(late)[..., None, None]
    out, state = accumulate(
        q.flatten(1, 2), k.flatten(1, 2), (v * whole[:, :, None, :, None]).flatten(1, 2),
        F.pad(decay[:, :, None], (0, 0, 0, rank - 1)).flatten(1, 2), scale=1.0, state=state, state_v_first=True,
        return_state=True, cu_seqlens=None if sequences.cu_seqlens is None else sequences.edges * rank,
    )  # fmt: skip
    seen = torch.ones(rank, rank, device=q.device).tril()
    weights = torch.einsum("btrhk,btshk->bthrs", q, k) * (
        now[..., None, None] - whole[..., None, None] * seen
    )
    return out.view(v.shape) + torch.einsum("bthrs,btshv->btrhv", weights, v), state


def finished(y: Tensor, v: Tensor, D: Tensor | None, z: Tensor | None, weights: Tensor | None) -> Tensor:
    """With `weights` the ranks are summed."""
    y = y if D is None else y + v * D[:, None]
    y = y if z is None else y * F.silu(z)
    return y if weights is None else (y * weights.transpose(0, 1)).sum(-3)


def run(call: Call, cu_seqlens: Tensor | None, pairwise: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns y in fp32, with an axis for the ranks unless there is a MIMO_Out, and the four states."""
    sequences = _check(call, cu_seqlens)
    decay, dt, trap = (x.mT.float() for x in (call.ADT, call.DT, call.Trap))
    angles = sequences.cumsum(turn_of(call.Angles, dt))
    if call.angle_state is not None:
        angles = angles + sequences.for_each_token(call.angle_state)
    angles, copies = angles.remainder(math.tau), call.V.shape[2] // call.Q.shape[3]
    q, k = (
        turned(x.float().repeat_interleave(copies, 3) + bias.transpose(0, 1), angles[:, :, None], pairwise)
        for x, bias in ((call.Q, call.Q_bias), (call.K, call.K_bias))
    )
    v, states = by_rank(call.V, call.MIMO_V), None
    if call.ssm_state is not None and call.k_state is not None and call.v_state is not None:
        states = call.ssm_state, call.k_state, by_rank(call.v_state, call.MIMO_V)
    y, state = scan(sequences, q, k, v, decay, dt, trap.sigmoid(), states)
    y = finished(y, v, call.D, None if call.Z is None else by_rank(call.Z, call.MIMO_Z), call.MIMO_Out)
    last = sequences.last
    return y, (last(angles, call.angle_state), state, last(k, call.k_state), last(call.V, call.v_state))
