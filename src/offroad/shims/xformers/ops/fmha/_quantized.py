"""Keys and values that xformers packs into int32. Each scale and its shift are two halves in one int32."""

import torch
from torch import Tensor

from offroad.base.errors import InputError


def _restored(codes: Tensor, scale_shift: Tensor, dtype: torch.dtype) -> Tensor:
    """`codes` has one more axis than `scale_shift`. Upstream's kernel works in fp16 too."""
    halves = scale_shift[..., None].contiguous().view(torch.float16)
    return (codes.half() * halves[..., :1] + halves[..., 1:]).to(dtype)


def from_int4(packed: Tensor, query: Tensor) -> Tensor:
    """A row has a scale and shift for each group, and then eight codes in each int32, the lowest first."""
    dim = query.shape[-1]
    groups = packed.shape[-1] - dim // 8
    if dim % 8 or groups < 1 or dim % groups:
        raise InputError(
            f"a head of {dim} in int4 takes {dim / 8:g} int32 and one for each group, not {packed.shape[-1]}"
        )
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    codes = (packed[..., groups:, None] >> shifts & 15).flatten(-2).unflatten(-1, (groups, dim // groups))
    return _restored(codes, packed[..., :groups], query.dtype).flatten(-2)


def from_fp8(packed: Tensor, scale_shift: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row of each head has its own scale and shift. Heads that were expanded stay so."""
    if scale_shift.dtype != torch.int32 or scale_shift.numel() != packed.shape[:-1].numel():
        raise InputError(
            f"fp8 scales must be int32 with shape {tuple(packed.shape[:-1])}, "
            f"not {scale_shift.dtype} with {tuple(scale_shift.shape)}"
        )
    rows, scale_shift = packed.shape[:-1], scale_shift.reshape(packed.shape[:-1])
    if packed.stride(-2) == scale_shift.stride(-1) == 0:
        packed, scale_shift = packed[..., :1, :], scale_shift[..., :1]
    return _restored(packed.contiguous().view(torch.float8_e4m3fn), scale_shift, dtype).expand(*rows, -1)
