"""xformers' masks for keys in a cache: padded, with gaps, or in pages."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.xformers.ops.fmha._lengths import _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo
from offroad.shims.xformers.ops.fmha._masks import BOTTOM_RIGHT, Blocks, checked_sides


def _padded(
    q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], device: Any = None
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
    return queries, _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, kv_padding, device=device)


class BlockDiagonalPaddedKeysMask(Blocks):
    """Each sequence has `kv_padding` slots."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Any = None,
    ) -> Self:
        """`causal_diagonal` is from older releases. It follows from the lengths, and upstream no longer reads it."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type["_Paged"]) -> "_Paged":
        keys = dataclasses.replace(self.k_seqinfo, padding=block_tables.shape[1] * page_size)
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    corner = BOTTOM_RIGHT

    def __init__(
        self,
        q_seqinfo: _SeqLenInfo,
        k_seqinfo: _PaddedSeqLenInfo,
        _batch_sizes: Sequence[int] | None = None,
        _window_size: int | None = None,
        causal_diagonal: Any = None,
    ) -> None:
        super().__init__(q_seqinfo, k_seqinfo, _batch_sizes, _window_size)
        self.causal_diagonal = causal_diagonal


class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    def __init__(
        self, q_seqinfo: _SeqLenInfo, k_seqinfo: _PaddedSeqLenInfo, window_left: int, window_right: int
    ) -> None:
        super().__init__(q_seqinfo, k_seqinfo)
        self.window_left, self.window_right = checked_sides(window_left, window_right)

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)


class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    corner = BOTTOM_RIGHT

    def __init__(self, q_seqinfo: _SeqLenInfo, k_seqinfo: _PaddedSeqLenInfo, _window_size: int) -> None:
        super().__init__(q_seqinfo, k_seqinfo, None, _window_size)

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_size)


class BlockDiagonalGappyKeysMask(Blocks):
    """Each sequence's keys start anywhere, and sequences may share them."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Any = None,
    ) -> Self:
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type["_Paged"]
    ) -> "_Paged":
        """This mask must describe a cache in which each sequence has `notional_padding` slots."""
        if notional_padding % page_size:
            raise InputError(
                f"Notional padding should be divisible by the page size, {page_size}, and is {notional_padding}"
            )
        keys = self.k_seqinfo
        starts = [start - row * notional_padding for row, start in enumerate(keys.seqstart_py[:-1])]
        paged = _GappySeqInfo.from_seqlens_gappy(starts, keys.seqlen_py, True, device=keys.seqstart.device)
        # The tensors may have been updated in place, and then the lists are out of date.
        rows = torch.arange(len(starts), dtype=torch.int32, device=keys.seqstart.device)
        paged.seqstart[:-1] = keys.seqstart[:-1] - rows * notional_padding
        paged.seqlen = paged.seqstart[:-1] + keys.seqlen
        return paged_type(self.q_seqinfo, paged, block_tables, page_size)


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    corner = BOTTOM_RIGHT


class _Paged(Blocks):
    """Slot t of sequence b is key `block_tables[b, t // page_size] * page_size + t % page_size`."""

    _UNPAGED_TYPE: type[Blocks]

    def __init__(self, q_seqinfo: _SeqLenInfo, k_seqinfo: Any, block_tables: Tensor, page_size: int) -> None:
        super().__init__(q_seqinfo, k_seqinfo)
        self.block_tables, self.page_size = block_tables, page_size

    def _columns(self) -> tuple[int, list[Tensor]]:
        table, ends = self.block_tables.cpu().long(), self.k_seqinfo.seqlen.tolist()
        is_gappy = isinstance(self.k_seqinfo, _GappySeqInfo)
        starts = self.k_seqinfo.seqstart.tolist() if is_gappy else [0] * len(ends)
        slots = (table[..., None] * self.page_size + torch.arange(self.page_size, device="cpu")).flatten(1)
        columns = [row[start:end] for row, start, end in zip(slots, starts, ends, strict=False)]
        return (int(table.max()) + 1) * self.page_size, columns


class PagedBlockDiagonalPaddedKeysMask(_Paged):
    _UNPAGED_TYPE: type[Blocks] = BlockDiagonalPaddedKeysMask

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Any = None,
    ) -> Self:
        lengths = _padded(q_seqlen, block_tables.shape[1] * page_size, kv_seqlen, device)
        return cls(*lengths, block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    corner, _UNPAGED_TYPE = BOTTOM_RIGHT, BlockDiagonalCausalWithOffsetPaddedKeysMask


class PagedBlockDiagonalGappyKeysMask(_Paged):
    _UNPAGED_TYPE: type[Blocks] = BlockDiagonalGappyKeysMask

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Any = None,
    ) -> Self:
        device = block_tables.device if device is None else device
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, True, device=device)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys, block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    corner, _UNPAGED_TYPE = BOTTOM_RIGHT, BlockDiagonalCausalWithOffsetGappyKeysMask
