"""What the stages of Mamba-2's scan share. Their dt and dA_cumsum are (batch, heads, chunks, chunk size)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.ops._checks import Checks


class Stage(NamedTuple):
    x: Tensor
    B: Tensor
    dt: Tensor
    dA_cumsum: Tensor
    C: Tensor | None = None
    prev_states: Tensor | None = None
    D: Tensor | None = None
    z: Tensor | None = None
    seq_idx: Tensor | None = None
    names: str = ""

    def check(self) -> None:
        check = Checks(self)
        check.tensors()
        check.shape("x", ["batch", "tokens", "heads", "dim"])
        batch, tokens, heads, dim = self.x.shape
        check.shape("B", [batch, tokens, "groups", "state size"])
        groups, size = self.B.shape[2:]
        check.that(
            groups and heads % groups == 0, f"the {groups} groups of B do not divide the {heads} heads of x"
        )
        check.shape("dt", [batch, heads, "chunks", "chunk size"])
        check.that(
            self.dt.shape[2:].numel() >= tokens, f"the chunks of dt do not hold the {tokens} tokens of x"
        )
        check.shape("dA_cumsum", self.dt.shape)
        check.shape("C", self.B.shape)
        check.shape("prev_states", [batch, self.dt.shape[2], heads, dim, size])
        check.shape("D", [heads], [heads, dim])
        check.shape("z", self.x.shape)
        check.shape("seq_idx", [batch, tokens])

    def chunked(self, x: Tensor) -> Tensor:
        """From (batch, tokens, heads or groups, dim) to fp32 (batch, heads, chunks, chunk size, dim)."""
        x = F.pad(x.float(), (0, 0, 0, 0, 0, self.dt.shape[2:].numel() - x.shape[1]))
        return (
            x.repeat_interleave(self.x.shape[2] // x.shape[2], 2)
            .transpose(1, 2)
            .unflatten(2, self.dt.shape[2:])
        )

    def finished(self, y: Tensor) -> Tensor:
        """Out of chunks, with D and z."""
        y = y.flatten(2, 3).transpose(1, 2)[:, : self.x.shape[1]]
        y = y if self.D is None else y + self.x * self.D.float().view(len(self.D), -1)
        return (y if self.z is None else y * F.silu(self.z.float())).to(self.x.dtype)

    def by_token(self, start: Tensor | None) -> tuple[list[Tensor], Tensor]:
        """For the `_ref` forms: each place's result if there is a C, and each chunk's last state."""
        x, B, C = self.chunked(self.x), self.chunked(self.B), None if self.C is None else self.chunked(self.C)
        decays = self.dA_cumsum.diff(prepend=torch.zeros_like(self.dA_cumsum[..., :1])).exp()
        state, results = x.new_zeros(()) if start is None else start.transpose(1, 2).float(), []
        for i in range(x.shape[3]):
            added = (self.dt[..., i, None] * x[..., i, :])[..., None] * B[..., i, None, :]
            state = decays[..., i, None, None] * state + added
            if C is not None:
                results.append((state * C[..., i, None, :]).sum(-1))
        return results, state.transpose(1, 2)


def ids_at_ends(seq_idx: Tensor, chunks: int, size: int) -> Tensor:
    """The id of each chunk's last token."""
    ends = torch.arange(1, chunks + 1, device=seq_idx.device) * size
    return seq_idx[:, ends.clamp(max=seq_idx.shape[1]) - 1]
