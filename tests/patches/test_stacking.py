"""Experts that transformers stacks as they load."""

import re
import warnings
from pathlib import Path

import pytest
import transformers
from patches.decoding_models import build
from torch.testing import assert_close

import offroad


def asks_for_huge_pages(tensor):
    regions = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    middle = tensor.data_ptr() + tensor.nbytes // 2
    return any(
        int(first, 16) <= middle < int(end, 16) and "hg" in flags.split() for first, end, flags in regions
    )


@pytest.mark.parametrize("fast", [True, False])
def test_they_keep_their_values_and_are_ordinary_tensors(fast, tmp_path):
    saved = build("qwen3_moe", num_hidden_layers=1, hidden_size=1024, moe_intermediate_size=256)
    saved.save_pretrained(tmp_path)
    with warnings.catch_warnings(action="ignore"):  # that transformers is already imported
        offroad.install(fast_linear=fast)
    try:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    finally:
        offroad.uninstall()
    assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0, check_stride=True)
    stacked = loaded.model.layers[0].mlp.experts.gate_up_proj
    assert stacked.untyped_storage().resizable() and stacked.untyped_storage().nbytes() == stacked.nbytes
    if Path("/sys/kernel/mm/transparent_hugepage").exists() and fast:
        assert asks_for_huge_pages(stacked)
