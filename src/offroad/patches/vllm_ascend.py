"""Lets vllm-ascend's Qwen3-Next and Qwen3.5 layers run without Triton, as on the 310P.

The layers' own modules are patched, and not vLLM's: these layers pass other arguments, and lay their states out
another way, than vLLM's do. From 0.19 on they call NPU operators, and have none of these names.
"""

import sys
from typing import Any

import torch

from offroad.base import ledger, options
from offroad.patches.vllm import has_triton

_NO_KERNEL = "its own kernel cannot run here"


def _swap(owner: Any, target: str, ours: object) -> None:
    ledger.record(target, "applied", _NO_KERNEL, ledger.swap(owner, target.rpartition(".")[2], ours))


def apply(name: str, late: bool) -> None:
    module = sys.modules[name]
    if "chunk_gated_delta_rule" not in vars(module):
        return ledger.record(name, "skipped", "this version's layer calls NPU operators")
    if has_triton() and options.backend is None:
        return ledger.record(name, "skipped", "vllm-ascend's own kernels run here")
    from offroad.shims.vllm_ascend import _layers

    for attribute, ours in _layers.FUNCTIONS.items():
        if attribute in vars(module):
            _swap(module, f"{name}.{attribute}", ours)

    # Release 0.18's Qwen3.5 also calls two operators. One is not built for the 310P, and the other is Triton.
    if name.endswith("qwen3_5") and "to_int64_tuple" in vars(module):
        if sys.modules["vllm_ascend.utils"].is_310p():
            conv = _layers.npu_causal_conv1d_custom
            _swap(torch.ops._C_ascend, f"torch.ops._C_ascend.{conv.__name__}", conv)
        if not has_triton():
            split = _layers.triton_split_qkv_rmsnorm_mrope
            _swap(torch.ops.vllm, f"torch.ops.vllm.{split.__name__}", split)
