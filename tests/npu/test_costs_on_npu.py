"""What a decode costs a device: the operators that it launches, and the bytes that they move."""

import json
import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from support import npu
from support.ops import assert_right, ints, same
from support.speech import FOLDER
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from offroad.ops import _dispatch, _selfcheck
from offroad.ops.attention import _op as attention
from offroad.ops.attention import cases, decode, portable, reference
from offroad.ops.attention.call import Call
from offroad.ops.linear import linear, packed, quantize
from offroad.redirect.operators import int4
from offroad.speech.fish import config
from offroad.speech.fish.model import Model
from offroad.speech.runner import Bounds, Runner

NPU, META = torch.device("npu"), torch.device("meta")


class Costs(TorchDispatchMode):
    """Views and bare allocations are free. An index reads only what it gives."""

    operators = moved = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with self:  # `to` and `reshape` pass for views, and may copy
            if op.is_view and (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.__name__ and "view" not in op.__name__:
            touched = args[1:] if op.__name__.startswith("index") else args
            self.operators += 1
            self.moved += sum(x.nbytes for x in tree_leaves((touched, result)) if isinstance(x, torch.Tensor))
        return result


@pytest.fixture(autouse=True)
def _seen_through(monkeypatch):
    """A mode is otherwise shown each op as one operator."""
    monkeypatch.setattr(_dispatch, "is_watched", lambda: False)


def decoding(batch=2, queries=1, appends=True, rotary=False, paged=False, **fields):
    q, (k_new, v_new) = torch.randn(batch, queries, 4, 16), torch.randn(2, batch, queries, 2, 16)
    k, v = torch.randn(2, *((3 * batch, 4) if paged else (batch, 12)), 2, 16)
    fields = {"seqlens_k": ints(*range(3, 3 + batch)), "right": 0} | fields
    if appends:
        fields |= {"k_new": k_new, "v_new": v_new}
    if rotary:
        fields |= dict(zip(("rotary_cos", "rotary_sin"), torch.rand(2, 10, 8), strict=True))
    if paged:
        fields.setdefault("page_table", ints(*range(3 * batch)).view(batch, 3))
    return Call(q[:, 0] if "cu_seqlens_q" in fields else q, k, v, **fields)


@pytest.mark.parametrize(
    ("most", "form"),
    [
        (24, {"appends": False, "seqlens_k": None}),
        (24, {"appends": False}),
        (24, {}),
        (34, {"rotary": True}),
        (40, {"appends": False, "paged": True, "cu_seqlens_q": ints(0, 1, 2), "max_seqlen_q": 1}),
        (60, {"rotary": True, "paged": True, "cache_rows": ints(1, 0)}),
    ],
    ids=str,
)
def test_a_decode_is_few_operators_and_always_has_a_mask(most, form, monkeypatch):
    masks, original = [], torch.nn.functional.scaled_dot_product_attention

    def sdpa(q, k, v, mask=None, **options):
        masks.append(mask)
        return original(q, k, v, mask, **options)

    monkeypatch.setattr("offroad.ops.attention.sdpa.scaled_dot_product_attention", sdpa)
    call = _selfcheck.copied(decoding(**form), "npu")
    with torch.inference_mode(), Costs() as costs:
        attention(call)
    assert costs.operators <= most and len(masks) == 1 and masks[0] is not None


def test_short_decodes_match_the_reference():
    """The seeded calls, less the features that the short path leaves to the general one."""
    taken = 0
    for seed in range(500):
        call = cases.sample(seed, torch.float32)
        call = call._replace(return_lse=False, softcap=0.0, chunk=0, alibi_slopes=None, sinks=None, qv=None)
        if decode.takes(call, 1 << 18):
            assert_right("attention", call, "npu", npu.without_sync)
            taken += 1
    assert taken > 40


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize(
    "form",
    [
        {"seqlens_k": ints(3, 12)},
        {"seqlens_k": ints(3, 8), "max_seqlen_k": 8},
        {"seqlens_k": ints(3, -1), "cache_rows": ints(0, 0)},
        {"seqlens_k": ints(3, 3), "cache_rows": ints(1, 2)},
        {"rotary": True, "seqlens_k": ints(3, 10)},
        {"rotary": True, "rotary_offsets": ints(0, 10)},
        {"paged": True, "seqlens_k": ints(3, 3), "page_table": ints(0, 1, 99, -1, 1, 2).view(2, 3)},
    ],
    ids=str,
)
def test_a_bad_sequence_gives_nan_and_spoils_no_other(form, queries):
    call = decoding(queries=queries, **form)
    there = _selfcheck.copied(call, "npu")
    out = npu.without_sync(portable.run)(there)[0].cpu()
    each = ("q", "k_new", "v_new", "seqlens_k", "cache_rows", "rotary_offsets", "page_table")
    first = call._replace(**{name: x[:1] for name in each if (x := getattr(call, name)) is not None})
    torch.testing.assert_close(out[:1], reference.run(first)[0].float())
    torch.testing.assert_close((there.k.cpu(), there.v.cpu()), (call.k, call.v))
    assert out[1].isnan().all()


@pytest.mark.parametrize("edges", [(0, 1, 2, 3), (0, 1, 1, 2), (1, 2, 3, 3), (0, 0, 0, 0)], ids=str)
def test_a_packed_decode_may_have_idle_sequences_and_spare_rows(edges):
    call = decoding(3, appends=False, paged=True, cu_seqlens_q=ints(*edges), max_seqlen_q=1)
    assert decode.takes(call, 1 << 18)
    assert_right("attention", call, "npu", npu.without_sync)
    out = attention(_selfcheck.copied(call._replace(cu_seqlens_q=ints(0, 1, 3, 3)), "npu"))[0].cpu()
    assert out[0].isfinite().all() and out[1].isnan().all()


def test_a_sequence_without_keys_gives_zeros_whatever_its_query():
    call = decoding(appends=False, seqlens_k=ints(0, 4))
    call.q[0] = math.nan
    assert same(attention(_selfcheck.copied(call, "npu"))[0][0], torch.zeros(1, 4, 16))


def frame_costs(device, weights, layers, **widths):
    """Of one step of S2-Pro, with that many layers in its slow and its fast model."""
    real = config.parse(json.loads((FOLDER / "real-layout.json").read_text())["config"])
    slow, fast = (
        replace(stack, layers=count, **widths)
        for stack, count in zip((real.slow, real.fast), layers, strict=True)
    )
    sizes = replace(real, slow=slow, fast=fast)
    shapes, host = sizes.shapes(), META if device == META else "cpu"

    def read(name):
        return torch.zeros(shapes[name], dtype=torch.bfloat16, device=host)

    with torch.inference_mode():
        runner = Runner(Model(sizes, read, device, torch.bfloat16, weights, 256), 1)
        runner.map_pages([], 16)
        rows = runner._upload([0])
        with Costs() as costs:
            runner.step(rows, Bounds(256, 30, False))
    return costs


def test_a_frame_of_speech_is_under_7000_operators():
    assert (
        frame_costs(NPU, None, (36, 4), dim=32, hidden=32, heads=2, kv_heads=1, head_dim=16).operators < 7000
    )


def test_int8_weights_move_less_than_bf16_and_without_a_kernel_no_more(monkeypatch):
    def moved(weights):
        return frame_costs(META, weights, (1, 1)).moved

    monkeypatch.setattr("offroad.ops.linear.rounding._ITEMS_AT_ONCE", 1 << 30)
    whole = moved(None)
    assert moved("int8") < 0.55 * whole
    monkeypatch.setattr(packed, "_has_int8", lambda kind: False)
    with pytest.warns(RuntimeWarning, match="saves nothing"):
        assert moved("int8") == whole


@contextmanager
def kernels(**given):
    """Gives the device these operators. It runs them on the CPU, so that needs them too."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in given.items():
            library.impl(name, kernel, "PrivateUse1")
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"):
                library.impl(name, kernel, "CPU")
        try:
            packed._has_int8.cache_clear(), packed._has_int4.cache_clear()
            yield
        finally:
            packed._has_int8.cache_clear(), packed._has_int4.cache_clear()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_devices_own_kernels_get_the_rounded_weights(bits, dtype):
    weight, (x, gate), bias = torch.randn(512, 1056), torch.randn(2, 1, 1056).to(dtype), torch.randn(512)
    with kernels(_weight_int8pack_mm=torch._weight_int8pack_mm, **int4.KERNELS):
        placed, there = packed.place(weight, bits, NPU, dtype), [part.to(NPU) for part in (x, bias, gate)]
        with Costs() as costs:
            got = npu.without_sync(linear)(there[0], placed, there[1], gate=there[2])
    want = linear(x.float(), quantize(weight, bits), bias, gate=gate.float())
    assert got.dtype == dtype and (got.cpu() - want).norm() < 3 * torch.finfo(dtype).eps ** 0.9 * want.norm()
    assert placed.nbytes <= weight.numel() * (bits + 2) / 8
    assert costs.moved < placed.nbytes + 100 * x.numel()  # the weight once, and a few passes over x


def test_int4_that_is_moved_to_a_device_is_laid_out_once():
    weight, x = quantize(torch.randn(512, 1056), 4), torch.randn(2, 1056)
    with kernels(**int4.KERNELS):
        moved, there = weight.to(NPU), x.to(NPU)
        linear(there, moved)
        with Costs() as costs:
            got = npu.without_sync(linear)(there, moved)
    torch.testing.assert_close(got.cpu(), linear(x, weight), atol=1e-3, rtol=1e-4)
    assert costs.moved < 512 * 1056


def test_an_int4_kernel_with_another_layout_is_not_used():
    pack = int4.KERNELS["_convert_weight_to_int4pack"]
    swapped = int4.KERNELS | {
        "_convert_weight_to_int4pack": lambda pairs, n: pack(pairs << 4 | pairs >> 4, n)
    }
    with kernels(_weight_int8pack_mm=torch._weight_int8pack_mm, **swapped):
        assert packed.bits_kept(4, NPU, torch.bfloat16) == 8
    assert packed.bits_kept(4, NPU, torch.bfloat16) is None
