"""Which trial speaks for which of a vendor's kernels."""

import re

from offroad.hooks.probe import THE_REST, Faults

# Kernels that are built for each head size. The last axis of their first tensor is a head.
_WITH_HEADS = re.compile(r"flash_attn|attention|sageattn|delta_rule|gdn|kda|gla$")

# For a kernel with no trial of its own, the one that runs the same code.
_KIN = (
    (re.compile(r"flash_attn_(varlen|unpadded)"), "flash_attn_varlen_func"),
    (re.compile(r"flash_attn_(forward|backward|\w*packed)"), "flash_attn_func"),
)


def has_heads(kernel: str) -> bool:
    return _WITH_HEADS.search(kernel) is not None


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
