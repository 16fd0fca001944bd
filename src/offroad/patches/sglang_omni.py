"""Lets sglang-omni's Fish S2-Pro start, and its fast model attend, where the vendor kernels cannot run."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from offroad import shims
from offroad.base import options
from offroad.base.patching import Patch, applying
from offroad.catalog import installed
from offroad.ops.attention import attention

Function = Callable[..., Any]

_FLASH_ATTENTION_3 = (9, 0)
_FLASHINFER = ((8, 9), (10, 0), (12, 0))


def _vendor_works(module: str, kind: str, index: int | None) -> bool:
    """Whether this release has a kernel for the device, and the package that holds it is there."""
    names = {name.lstrip("_") for name in vars(sys.modules[module])}
    if kind == "npu":
        return "npu_kvcache_attention" in names and hasattr(torch.ops.npu, "npu_fused_infer_attention_score")
    if kind != "cuda" or torch.version.hip:
        return False
    capability = torch.cuda.get_device_capability(index)
    if capability == _FLASH_ATTENTION_3:
        return not installed.is_stand_in("sgl_kernel")
    return (
        capability in _FLASHINFER
        and "flashinfer_kvcache_attention" in names
        and installed.is_real("flashinfer")
    )


def _vendor_test(module: str) -> Callable[[Tensor], bool]:
    known = functools.cache(functools.partial(_vendor_works, module))

    def works(kind: str, index: int | None) -> bool:
        return known(kind, index)

    torch.compiler.assume_constant_result(works)
    return lambda q: options.backend is None and works(q.device.type, q.device.index)


def _cached_attention(module: str, original: Function) -> Function:
    vendor_works = _vendor_test(module)

    def flash_attn_kvcache_op(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        cache_seqlens: Tensor | None = None,
        causal: bool = False,
        num_splits: int = 0,
        cache_position: int = -1,
    ) -> Tensor:
        if vendor_works(q):
            position = (
                {} if cache_position == -1 else {"cache_position": cache_position}
            )  # earlier releases lack it
            return original(q, k_cache, v_cache, k, v, cache_seqlens, causal, num_splits, **position)
        held = cache_position if cache_seqlens is None and cache_position >= 0 else cache_seqlens
        return attention(
            q, k_cache, v_cache, k_new=k, v_new=v, seqlens_k=held, causal=causal,
            _names="k=k_cache v=v_cache k_new=k v_new=v seqlens_k=cache_seqlens",
        )[0]  # fmt: skip

    return flash_attn_kvcache_op


def _sgl_attention(module: str, original: Function) -> Function:
    vendor_works, ours = (
        _vendor_test(module),
        shims.resolve("sgl_kernel.flash_attn.flash_attn_with_kvcache"),
    )

    @functools.wraps(original)
    def flash_attn_with_kvcache(q: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (original if vendor_works(q) else ours)(q, *args, **kwargs)

    return flash_attn_with_kvcache


def _on_any_device(original: Function) -> Function:
    """The result is the slow model's back end. The refusals are for the fast model's sake, which offroad now serves."""

    @functools.wraps(original)
    def resolve(*, gpu_id: int) -> str:
        try:
            return original(gpu_id=gpu_id)
        except RuntimeError as error:
            if "Fast-AR" not in str(error):
                raise
        return "triton" if torch.cuda.is_available() else "torch_native"

    return resolve


def rows(module: str) -> list[Patch]:
    present = vars(sys.modules[module])
    if module.endswith("engine_builder"):
        name = "resolve_fast_ar_attention_backend"
        name = f"_{name}" if f"_{name}" in present else name
        return [
            Patch(module, name, _on_any_device, "S2-Pro starts on any device", ("gpu_id",), optional=True)
        ]
    reason, parameters = "the fast model attends on any device", ("q", "k_cache", "v_cache", "cache_seqlens")
    found = [
        Patch(
            module, "flash_attn_kvcache_op", functools.partial(_cached_attention, module), reason, parameters,
            optional=module.endswith("modeling") or "flash_attn_with_kvcache" in present,
        )
    ]  # fmt: skip
    if "flash_attn_with_kvcache" in present:  # earlier releases import it with the module
        found.append(
            Patch(module, "flash_attn_with_kvcache", functools.partial(_sgl_attention, module), reason)
        )
    return found


apply = applying(rows)
