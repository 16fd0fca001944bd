"""Attention's back ends for other devices, as far as a CPU can check them."""

import pytest
import torch

from offroad.base import devices, options
from offroad.ops import _devices
from offroad.ops.attention import portable, reference, sdpa, triton
from offroad.ops.attention.call import Call


@pytest.mark.parametrize("window", [{}, {"right": 0}, {"right": 0, "left": 2}], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", [(0, 0, 2), (1, 0, 0), (1, 0, 2)], ids=["query", "first key", "key"])
@pytest.mark.parametrize("tokens", [5, 40])
def test_fused_attention_neither_hides_nor_spreads_nan(tokens, where, bad, window):
    qkv = torch.randn(3, 1, tokens, 2, 16, generator=torch.Generator().manual_seed(0))
    qkv[(*where, 0, 0)] = bad
    call = Call(*qkv, **window)
    streamed = portable.run(call._replace(return_lse=True))[0]
    torch.testing.assert_close(portable.run(call)[0], streamed, equal_nan=True)
    if bad is torch.nan:
        assert torch.equal(streamed.isnan(), reference.run(call)[0].isnan())


def test_calls_past_a_gpu_kernels_reach_are_declined():
    q = torch.empty(1, 1, 1, 128, device="meta")
    cache = torch.empty(128, 1, 1 << 25, 1, device="meta").permute(1, 2, 3, 0)
    assert "32 bits" in triton.unsupported(Call(q, cache, cache))
    assert sdpa.takes_masks(Call(q, q, q)) and not sdpa.takes_masks(Call(q, q, q[..., :64]))


def test_without_tensor_cores_a_prefill_goes_to_sdpa(monkeypatch):
    def is_declined(queries, keys, **fields):
        q, k = (torch.empty(1, tokens, 2, 64, device="meta") for tokens in (queries, keys))
        return "tensor cores" in (triton.declines(Call(q, k, k, right=0, **fields)) or "")

    monkeypatch.setitem(devices.DEVICES, "meta", devices.Device("Meta", has_triton=True))
    monkeypatch.setattr(triton, "_is_installed", lambda: True)
    monkeypatch.setattr(triton, "_selfcheck_fault", lambda call: None)
    assert not is_declined(512, 512)
    monkeypatch.setattr(_devices, "predates_ampere", lambda device: True)
    held = torch.empty(1, dtype=torch.int32, device="meta")
    assert is_declined(512, 512) and is_declined(512, 2048, seqlens_k=held)
    assert not is_declined(1, 512) and not is_declined(512, 512, softcap=1.0)
    assert not is_declined(32, 32768, seqlens_k=held)
    monkeypatch.setattr(options, "backend", "triton")
    assert not is_declined(512, 512)


@pytest.mark.parametrize(
    ("capability", "hip", "is_old"), [((7, 5), None, True), ((8, 0), None, False), ((7, 0), "6.4", False)]
)
def test_which_cards_predate_ampere(capability, hip, is_old, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert _devices.predates_ampere.__wrapped__(torch.device("cuda")) == is_old
