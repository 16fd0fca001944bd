"""`nn.Linear` under offroad: the same layer, through the linear op where that is faster."""

import io

import pytest
import torch
from support.processes import hosted
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from offroad.ops._selfcheck import TOLERANCES
from offroad.speedups.products import layers, routing

ROUTED = {("linear", "native"): 1}


@pytest.fixture
def layer(monkeypatch):
    """On a machine where the op takes every kind of call."""
    monkeypatch.setattr(nn.Linear, "forward", layers._forward(nn.Linear.forward))
    monkeypatch.setattr(routing, "_is_faster", lambda *_: True)
    return nn.Linear(200, 700).requires_grad_(False)


def exact(layer, x):
    return functional.linear(x.double(), layer.weight.double(), layer.bias.double())


@pytest.mark.parametrize("shape", [(200,), (1, 1, 200), (5, 200), (2, 33, 200), (600, 200)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_results_are_within_rounding(layer, dtype, shape, calls):
    x = torch.randn(*reversed(shape)).to(dtype).permute(*reversed(range(len(shape))))
    got, (atol, rtol) = layer.to(dtype)(x), TOLERANCES[dtype]
    assert calls() == ROUTED and got.dtype == dtype and got.is_contiguous()
    torch.testing.assert_close(got.double(), exact(layer, x), atol=atol, rtol=rtol)


def test_autocast_chooses_the_dtype(layer, calls):
    x = torch.randn(9, 200)
    with torch.autocast("cpu"):
        got, want = layer(x), functional.linear(x, layer.weight, layer.bias)
    assert calls() == ROUTED
    torch.testing.assert_close(got, want, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    ("dtype", "is_slow_half", "vectors", "has_bf16_products", "most"),
    [
        (torch.float32, False, "avx2", False, "12 to 64 rows"),
        (torch.float32, False, "avx512", False, "12 to 64 rows"),
        (torch.float32, False, "avx512", True, "over 64 rows"),
        (torch.float32, False, "neon", True, "3 to 11 rows"),
        (torch.float32, False, "baseline", False, None),
        (torch.float16, True, "baseline", False, "over 64 rows"),
        (torch.bfloat16, True, "avx512", False, "over 64 rows"),
        (torch.bfloat16, False, "avx512", True, "over 64 rows"),
        (torch.bfloat16, False, "avx512", False, "3 to 11 rows"),
    ],
)
def test_the_cpu_decides_how_many_rows_the_op_takes(dtype, is_slow_half, vectors, has_bf16_products, most):
    assert [None, *routing._KINDS][
        routing._kinds_won(dtype, is_slow_half, vectors, has_bf16_products)
    ] == most


def test_a_changed_weight_is_seen(layer):
    x = torch.randn(9, 200)
    layer(x), layer.weight.mul_(-2)
    torch.testing.assert_close(layer(x), exact(layer, x).float())


def scripted(layer, x):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(layer), saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))(x)


def counted(layer, x):
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
    assert counter.get_total_flops() == 2 * x.numel() * 700
    return y


def differentiated(layer, x):
    y = layer.requires_grad_()(x)
    y.sum().backward()
    torch.testing.assert_close(layer.weight.grad[0], x.sum(0))
    return y.detach()


def transposed(layer, x):
    layer.weight.data = layer.weight.T.contiguous().T
    return layer(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "run",
    [
        scripted,
        counted,
        differentiated,
        transposed,
        lambda layer, x: torch.jit.trace(layer, x, check_trace=False)(x),
        lambda layer, x: torch.export.export(layer, (x,)).module()(x),
        lambda layer, x: torch.compile(layer, backend="eager", fullgraph=True)(x),
        lambda layer, x: torch.fx.symbolic_trace(layer)(x),
        lambda layer, x: torch.vmap(layer)(x[None])[0],
        lambda layer, x: layer.double()(x.double()).float(),
        lambda layer, x: layer(x.as_subclass(type("Marked", (torch.Tensor,), {}))).as_subclass(torch.Tensor),
        lambda layer, x: layer(torch.nested.nested_tensor([x, x])).unbind()[0],
    ],
)
def test_what_the_op_cannot_do_stays_with_torch(layer, run, calls):
    x = torch.randn(9, 200)
    torch.testing.assert_close(run(layer, x), exact(layer, x).float())
    assert calls() == {}


@pytest.mark.parametrize("x", [torch.ones(9, 201), torch.ones(9, 200).half(), torch.ones(9, 200).long()])
def test_errors_are_torchs_own(layer, x):
    with pytest.raises(RuntimeError, match="mat1 and mat2"):
        layer(x)


PROGRAM = """
import offroad, torch
layer, x = torch.nn.Linear(512, 512).half(), torch.randn(100, 512).half()
with torch.no_grad():
    torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias), atol=2e-3, rtol=2e-3)
report = offroad.report()
print([row["status"] for row in report["patches"] if row["target"].startswith("linear")], len(report["calls"]))
offroad.uninstall()
assert torch.nn.Linear.forward.__globals__["__name__"] == "torch.nn.modules.linear"
"""


def test_the_report_gives_the_rule_and_the_flag_turns_it_off():
    assert hosted(PROGRAM, env={"ATEN_CPU_CAPABILITY": "default"}).stdout.strip() == "['applied'] 1"
    assert hosted(PROGRAM, "--no-fast-linear").stdout.strip() == "[] 0"


@pytest.mark.parametrize("shape", [(200,), (4, 200), (2, 3, 200), (2, 800, 200)], ids=str)
def test_a_frozen_layers_result_can_be_edited_in_place(layer, shape, calls):
    with torch.no_grad():
        hidden = layer(torch.randn(shape))
    offset = nn.Parameter(torch.zeros(700))
    hidden += offset
    hidden.sum().backward()
    assert calls() == ROUTED and offset.grad.eq(hidden.numel() // 700).all()


def test_a_wrapper_of_the_function_is_called(layer, monkeypatch):
    original, x = functional.linear, torch.randn(9, 200)
    monkeypatch.setattr(functional, "linear", lambda *arguments: -original(*arguments))
    assert torch.equal(layer(x), -original(x, layer.weight, layer.bias))


@pytest.mark.parametrize("kept", [0, 1024])
def test_a_freed_weight_gets_torchs_error(layer, kept):
    flat = torch.zeros(64 + 700 * 200)
    layer.weight.data = flat[64:].view(700, 200)
    flat.untyped_storage().resize_(kept)
    with pytest.raises(RuntimeError, match="out of bounds"):
        layer(torch.randn(9, 200))
