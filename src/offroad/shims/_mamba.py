"""Mamba's scan in its own layout, and the steps around Mamba-2's, which functions and layers share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import Checks
from offroad.ops.ssm import ssm


class _Scan(NamedTuple):
    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    names: str = ""


def _heads(call: _Scan) -> int:
    """Checks the call. A head is the channels that share both B and C."""
    check = Checks(call)
    if not torch.compiler.is_compiling():  # Dynamo warns of its cache
        check.tensors()
    check.shape("u", ["batch", "dim", "tokens"])
    batch, dim, tokens = call.u.shape
    check.shape("A", [dim, "state size"])
    for field in ("delta", "z"):
        check.shape(field, call.u.shape)
    for field in ("D", "delta_bias"):
        check.shape(field, [dim])
    size, counts = call.A.shape[1], []
    for field, x in (("B", call.B), ("C", call.C)):
        check.shape(field, [batch, size, tokens], [batch, "groups", size, tokens], [dim, size])
        counts.append(dim if x.dim() == 2 else 1 if x.dim() == 3 else x.shape[1])
        if counts[-1] == 0 or dim % counts[-1]:
            check.fail(f"the {counts[-1]} groups of {field} do not divide the {dim} channels of u")
    return max(counts) if max(counts) % min(counts) == 0 else dim


def as_complex(matrix: Tensor) -> Tensor:
    """Beside a complex A, a B or C that varies has each token's real and imaginary part side by side."""
    if not isinstance(matrix, Tensor) or matrix.dim() < 3:
        return matrix
    if matrix.is_complex() or matrix.shape[-1] % 2:
        raise InputError("with a complex A, a B or C that varies must be real, with two items for each token")
    return torch.complex(matrix[..., ::2].float(), matrix[..., 1::2].float())


def _complex_scan(call: _Scan, softplus: bool, span: int = 32) -> tuple[Tensor, Tensor]:
    """The op is real, so this scans in torch: by doubling within `span` tokens, and then from span to span."""
    batch, dim, tokens = call.u.shape
    u, steps = (
        call.u.float(),
        call.delta.float() + (0 if call.delta_bias is None else call.delta_bias[:, None]),
    )
    steps = F.softplus(steps) if softplus else steps

    def for_each_channel(x: Tensor, part: slice) -> Tensor:
        if x.dim() == 2:
            return x[..., None]
        return x[:, None, :, part] if x.dim() == 3 else x[..., part].repeat_interleave(dim // x.shape[1], 1)

    state, parts = call.A.new_zeros(batch, *call.A.shape), [u[..., :0]]
    for part in (slice(start, start + span) for start in range(0, tokens, span)):
        step = steps[:, :, None, part]
        decays, states = (
            (step * call.A[..., None]).exp(),
            step * u[:, :, None, part] * for_each_channel(call.B, part),
        )
        for shift in (2**power for power in range((step.shape[3] - 1).bit_length())):
            states = states + decays * F.pad(states[..., :-shift], (shift, 0))
            decays = decays * F.pad(decays[..., :-shift], (shift, 0), value=1)
        states = states + decays * state[..., None]
        state = states[..., -1]
        parts.append(2 * (states * for_each_channel(call.C, part)).sum(2).real)
    y = torch.cat(parts, 2) + (0 if call.D is None else u * call.D[:, None])
    return (y if call.z is None else y * F.silu(call.z.float())).to(call.u.dtype), state


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    softplus: bool,
    return_state: bool = False,
    tokens_last: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Scan u (batch, dim, tokens). The result has that shape, and is contiguous only if `tokens_last`."""
    if isinstance(A, Tensor) and A.is_complex():
        _heads(call := _Scan(u, delta, A, as_complex(B), as_complex(C), D, z, delta_bias))
        return _complex_scan(call, softplus)
    heads = _heads(_Scan(u, delta, A, B, C, D, z, delta_bias))
    batch, dim, tokens = u.shape
    split = (heads, dim // heads)

    def by_token(x: Tensor) -> Tensor:
        return x.mT.unflatten(2, split)

    def by_group(x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x.expand(batch, tokens, -1, -1)
        return x.mT[:, :, None] if x.dim() == 3 else x.movedim(3, 1)

    y, state, _ = ssm(
        by_token(u), by_token(delta), A.unflatten(0, split), by_group(B), by_group(C),
        D=None if D is None else D.unflatten(0, split), z=None if z is None else by_token(z),
        dt_bias=None if delta_bias is None else delta_bias.unflatten(0, split), softplus=softplus,
        return_state=return_state, tokens_last=tokens_last, _names="x=u dt=delta dt_bias=delta_bias",
    )  # fmt: skip
    return y.flatten(1, 2) if tokens_last else y.flatten(2).mT, None if state is None else state.flatten(1, 2)


class Mamba2Layout(NamedTuple):
    """How the last axis of Mamba-2's input projection divides."""

    heads: int
    headdim: int
    groups: int
    conv_dim: int

    def split(self, zxbcdt: Tensor) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        """The result of the MLP that runs beside the scan, if there is one; z; xBC; and dt."""
        sizes = [self.heads * self.headdim, self.conv_dim, self.heads]
        rest = zxbcdt.shape[-1] - sum(sizes)
        if rest < 0 or rest % 2:
            raise InputError(
                f"the last axis of zxbcdt has {zxbcdt.shape[-1]} items, "
                f"but z, xBC and dt take {sum(sizes)}, and the rest must be even"
            )
        z0, x0, z, xBC, dt = zxbcdt.split_with_sizes([rest // 2, rest // 2, *sizes], -1)
        return F.silu(z0) * x0 if rest else None, z, xBC, dt

    def scan_inputs(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dim = self.heads * self.headdim
        each = (self.conv_dim - dim) // 2
        if self.groups <= 0 or each <= 0 or (self.conv_dim - dim) % (2 * self.groups):
            raise InputError(
                f"conv1d_weight has {self.conv_dim} rows, which is not {dim} for x, "
                f"and then B and C in {self.groups} groups"
            )
        x, B, C = xBC.split_with_sizes([dim, each, each], -1)
        groups = (*xBC.shape[:-1], self.groups, each // self.groups)
        return self.by_head(x), B.view(groups), C.view(groups)

    def by_head(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], self.heads, self.headdim)


def concat_mlp(mlp: Tensor | None, y: Tensor) -> Tensor:
    """The gated MLP's channels, if the layer has any, and then those of the scan."""
    return y if mlp is None else torch.cat([mlp, y], -1)
