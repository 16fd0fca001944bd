"""Moves between the slots of SGLang's KV cache."""

import ctypes

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.sgl_kernel._indices import within

__all__ = ["copy_all_layer_kv_cache_cpu"]


def copy_all_layer_kv_cache_cpu(data_ptrs: Tensor, strides: Tensor, tgt_loc: Tensor, src_loc: Tensor) -> None:
    """Copy slots within each buffer, reading all before writing any.

    A buffer is an address and the bytes of a slot. Its size is not given, so a slot past its end cannot be refused.
    """
    if any(x.device.type != "cpu" for x in (data_ptrs, strides, tgt_loc, src_loc)):
        raise InputError("copy_all_layer_kv_cache_cpu takes tensors on the CPU")
    if data_ptrs.dtype not in (torch.uint64, torch.int64) or data_ptrs.shape != strides.shape:
        raise InputError("data_ptrs must hold one 64-bit address for each of the strides")
    if tgt_loc.dim() != 1 or tgt_loc.shape != src_loc.shape:
        raise InputError(
            f"tgt_loc {tuple(tgt_loc.shape)} and src_loc {tuple(src_loc.shape)} must be equal vectors"
        )
    if not len(tgt_loc):
        return
    slots = max(int(tgt_loc.max()), int(src_loc.max())) + 1
    targets, sources = within("tgt_loc", tgt_loc, slots), within("src_loc", src_loc, slots)
    buffers = list(zip(data_ptrs.flatten().tolist(), strides.flatten().tolist(), strict=True))
    if any(address <= 0 or size <= 0 for address, size in buffers):
        raise InputError("each of data_ptrs and of strides must be above 0")
    for address, size in buffers:
        memory = (ctypes.c_uint8 * (slots * size)).from_address(address)
        rows = torch.frombuffer(memory, dtype=torch.uint8).view(slots, size)
        rows[targets] = rows[sources]
