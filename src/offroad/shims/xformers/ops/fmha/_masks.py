"""xformers' masks for a plain batch, and for sequences laid end to end."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.xformers.ops.fmha._lengths import _SeqLenInfo, moved

TOP_LEFT, BOTTOM_RIGHT = "top left", "bottom right"


def window_of(mask: Any) -> tuple[int, int]:
    """How many keys a query sees before and after its own place, with -1 for no limit."""
    if hasattr(mask, "window_left"):
        return mask.window_left, mask.window_right
    return (getattr(mask, "_window_size", None) or 0) - 1, -1


class AttentionBias:
    """A subclass of a program's own defines `materialize`."""

    corner: str | None = None  # where a causal diagonal starts
    _window_size: int | None = None  # how many keys a query sees, its own included

    def _block(self, queries: int, keys: int, dtype: torch.dtype, device: Any) -> Tensor:
        left, right = window_of(self)
        shift = 0 if self.corner == TOP_LEFT else keys - queries
        back = torch.arange(queries, device=device)[:, None] + shift - torch.arange(keys, device=device)
        block = torch.zeros(queries, keys, dtype=dtype, device=device)
        if left >= 0:
            block.masked_fill_(back > left, -torch.inf)
        if right >= 0 or self.corner is not None:
            block.masked_fill_(back < -max(right, 0), -torch.inf)
        return block

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        if self.corner is None and window_of(self) == (-1, -1):
            raise NotImplementedError(f"{type(self).__name__} does not define materialize")
        return self._block(shape[-2], shape[-1], dtype, device).expand(*shape).contiguous()

    def to(self, device: Any) -> Self:
        return moved(self, device)


def checked_window(size: int) -> int:
    if size <= 0:
        raise InputError(f"window_size must be 1 or more, not {size}")
    return size


def checked_sides(window_left: int, window_right: int) -> tuple[int, int]:
    if window_left < 0 or window_right < 0:
        raise InputError(
            f"window_left and window_right must be 0 or more, not {window_left} and {window_right}"
        )
    return window_left, window_right


class LowerTriangularMask(AttentionBias):
    corner = TOP_LEFT

    def __init__(self, device: Any = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        return self._block(shape[-2], shape[-1], dtype, device).expand(*shape) + self._bias.to(device)


class LowerTriangularFromBottomRightMask(AttentionBias):
    corner = BOTTOM_RIGHT

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    def __init__(self, _window_size: int) -> None:
        self._window_size = checked_window(_window_size)


class LocalAttentionFromBottomRightMask(AttentionBias):
    def __init__(self, window_left: int, window_right: int) -> None:
        self.window_left, self.window_right = checked_sides(window_left, window_right)


class Blocks(AttentionBias):
    """A batch of 1 that holds several sequences, each of which sees only its own keys."""

    def __init__(
        self,
        q_seqinfo: _SeqLenInfo,
        k_seqinfo: Any,
        _batch_sizes: Sequence[int] | None = None,
        _window_size: int | None = None,
    ) -> None:
        if len(q_seqinfo.seqstart_py) != len(k_seqinfo.seqstart_py):
            raise InputError("q_seqlen and kv_seqlen must list the same number of sequences")
        self.q_seqinfo, self.k_seqinfo, self._batch_sizes = q_seqinfo, k_seqinfo, _batch_sizes
        self._window_size = None if _window_size is None else checked_window(_window_size)

    def _columns(self) -> tuple[int, list[Tensor]]:
        """How many keys there are, and which of them each sequence has."""
        starts = self.k_seqinfo.seqstart.cpu()
        lengths = self.k_seqinfo.seqlen.cpu() if hasattr(self.k_seqinfo, "seqlen") else starts.diff()
        pairs = zip(starts.tolist(), lengths.tolist(), strict=False)
        return int(starts[-1]), [torch.arange(start, start + length, device="cpu") for start, length in pairs]

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        queries, (keys, columns) = self.q_seqinfo.seqstart_py[-1], self._columns()
        # With pages, the result has a column for each slot up to the last page, whatever was asked for.
        if shape[-2] != queries or (shape[-1] != keys and not hasattr(self, "block_tables")):
            raise InputError(f"the mask covers {(queries, keys)} queries and keys, not {tuple(shape[-2:])}")
        mask = torch.full((queries, keys), -torch.inf, dtype=dtype, device=device)
        for (top, bottom), own in zip(self.q_seqinfo.intervals(), columns, strict=True):
            mask[top:bottom, own.to(mask.device)] = self._block(bottom - top, len(own), dtype, device)
        return mask.expand(*shape[:-1], keys)


def _pack(tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    lengths = [x.shape[1] for x in tensors for _ in range(x.shape[0])]
    return lengths, torch.cat([x.flatten(0, 1) for x in tensors])[None]


class BlockDiagonalMask(Blocks):
    """Sequences laid end to end."""

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Self:
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        keys = queries if kv_seqlen is None else _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        return cls(queries, queries if keys.seqstart_py == queries.seqstart_py else keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        lengths, packed = _pack(tensors)
        mask = cls.from_seqlens(lengths)
        mask._batch_sizes = [x.shape[0] for x in tensors]
        return mask, packed

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        (q_lengths, q), (k_lengths, k) = _pack(tensors_q), _pack(tensors_k)
        mask = cls.from_seqlens(q_lengths, k_lengths)
        mask._batch_sizes = [x.shape[0] for x in tensors_q]
        return mask, q, k, None if tensors_v is None else _pack(tensors_v)[1]

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalMask":
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalMask":
        return BlockDiagonalCausalLocalAttentionMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )

    def make_local_attention_from_bottomright(self, window_size: int) -> "BlockDiagonalMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )


class BlockDiagonalCausalMask(BlockDiagonalMask):
    corner = TOP_LEFT


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    corner = BOTTOM_RIGHT

    def __init__(
        self,
        q_seqinfo: _SeqLenInfo,
        k_seqinfo: _SeqLenInfo,
        _batch_sizes: Sequence[int] | None = None,
        _window_size: int | None = None,
    ) -> None:
        super().__init__(q_seqinfo, k_seqinfo, _batch_sizes, _window_size)
        for (top, bottom), (left, right) in zip(q_seqinfo.intervals(), k_seqinfo.intervals(), strict=True):
            if bottom - top > right - left:
                raise InputError(
                    f"a sequence has {bottom - top} queries and only {right - left} keys, so some would see none"
                )


class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    pass


class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    pass
