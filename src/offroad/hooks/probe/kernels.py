"""Which trial speaks for which of a vendor's kernels."""

import re
import sys
from typing import Any

from offroad.hooks.probe import THE_REST, Faults

# Kernels that are built for each head size. The last axis of their first tensor is a head.
_WITH_HEADS = re.compile(r"flash_attn|attention|sageattn|delta_rule|gdn$|kda$|gla$")

# For a kernel with no trial of its own, the one that runs the same code.
_KIN = (
    (re.compile(r"flash_attn_(varlen|unpadded)"), "flash_attn_varlen_func"),
    (re.compile(r"flash_attn_(forward|backward|\w*packed)"), "flash_attn_func"),
    (re.compile(r"^get_scheduler_metadata$"), "flash_attn_with_kvcache"),  # which reads what it makes
    (re.compile(r"^causal_conv1d_fwd$"), "causal_conv1d_fn"),
    (re.compile(r"^(fwd|mamba_inner_fn)$"), "selective_scan_fn"),
)


def has_heads(kernel: str) -> bool:
    return _WITH_HEADS.search(kernel) is not None


def _like_scheduled(arguments: dict[str, Any]) -> tuple[Any, Any, int]:
    dtype = arguments.get("qkv_dtype", sys.modules["torch"].bfloat16)
    return arguments["cache_seqlens"].device, dtype, arguments["headdim"]


def _like_combined(arguments: dict[str, Any]) -> tuple[Any, Any, int]:
    parts = arguments["out_partial"]  # always fp32, which FlashAttention's other kernels refuse
    return parts.device, sys.modules["torch"].bfloat16, min(len(range(parts.shape[-1])), 256)


# Kernels whose first tensor misleads: the device, dtype and head size of the attention that they serve.
SUBJECTS = {"get_scheduler_metadata": _like_scheduled, "flash_attn_combine": _like_combined}


def needs_triton(module: str) -> bool:
    """Such kernels compile on their first call, and on a CPU they can only be interpreted."""
    parts = module.split(".")
    return parts[0] == "fla" or "triton" in parts


def fault_of(kernel: str, faults: Faults) -> tuple[bool, str | None]:
    """Whether any trial speaks for the kernel, and what is then wrong with it."""
    for trial in (kernel, *(kin for pattern, kin in _KIN if pattern.search(kernel)), THE_REST):
        if trial in faults:
            return True, faults[trial]
    others = [why for trial, why in faults.items() if trial != "import"]
    return bool(others), next(filter(None, others), None)
