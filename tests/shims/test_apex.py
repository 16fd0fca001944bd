"""apex's norms and dense layers."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support.oracles import close, randomise

from offroad import resolve

NORMS = "apex.normalization.fused_layer_norm"
LAYERS = ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def expected(x, shape, weight, bias, eps, is_rms):
    weight, bias = (None if each is None else each.double() for each in (weight, bias))
    if is_rms:
        return F.rms_norm(x.double(), shape, weight, eps)
    return F.layer_norm(x.double(), shape, weight, bias, eps)


def of_layer(layer, x):
    is_rms = not hasattr(layer, "bias")
    return expected(
        x, layer.normalized_shape, layer.weight, None if is_rms else layer.bias, layer.eps, is_rms
    )


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shape", [16, (3, 16)])
def test_layers(name, shape, backend):
    layer, x = (
        randomise(resolve(f"apex.normalization.{name}")(shape, eps=0.1)),
        torch.randn(16, 3, 2).permute(2, 1, 0),
    )
    assert list(layer.state_dict()) == ["weight", "bias"][: 1 if "RMS" in name else 2]
    with torch.no_grad():
        close(layer(x), of_layer(layer, x))
        close(pickle.loads(pickle.dumps(layer)).double()(x.double()), of_layer(layer, x), 1e-12)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("name", "affine"), [*((name, True) for name in LAYERS), *((name, False) for name in LAYERS[:2])]
)
def test_layers_have_gradients_and_can_be_exported(name, affine):
    layer = randomise(resolve(f"apex.normalization.{name}")(8, elementwise_affine=affine))
    x = torch.randn(3, 8, requires_grad=True)
    want = of_layer(layer, x)
    close(*(torch.autograd.grad(y[0, 0], x)[0] for y in (layer(x), want)))
    traced, exported = torch.jit.trace(layer, x), torch.export.export(layer, (x,))
    assert "offroad::" not in str(traced.inlined_graph) and "ops.offroad" not in exported.graph_module.code
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for form in (torch.jit.script(layer), traced, exported.module(), compiled):
        close(form(x), want)


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(LAYERS, [torch.float32, *[torch.float16] * 3], strict=True))
)
def test_whose_dtype_the_result_has(name, dtype):
    assert resolve(f"apex.normalization.{name}")(8).half()(torch.randn(2, 8)).dtype == dtype


@pytest.mark.parametrize(
    ("function", "autograd", "count"),
    [
        ("fused_layer_norm", "FusedLayerNormFunction", 0),
        ("fused_layer_norm_affine", "FusedLayerNormAffineFunction", 2),
        ("mixed_dtype_fused_layer_norm_affine", "FusedLayerNormAffineMixedDtypesFunction", 2),
        ("fused_rms_norm", "FusedRMSNormFunction", 0),
        ("fused_rms_norm_affine", "FusedRMSNormAffineFunction", 1),
        ("mixed_dtype_fused_rms_norm_affine", "FusedRMSNormAffineMixedDtypesFunction", 1),
    ],
)
def test_functions_and_the_compiled_module(function, autograd, count):
    x, parameters = 1e-3 * torch.randn(2, 3, 8).bfloat16(), list(torch.randn(count, 8))
    is_rms, is_mixed = "rms" in function, "mixed" in function
    want = expected(x, (8,), *[*parameters, None, None][:2], 1e-6, is_rms)
    compiled = "rms_" * is_rms + "forward" + "_affine" * bool(count) + "_mixed_dtypes" * is_mixed
    out, *statistics = resolve(f"fused_layer_norm_cuda.{compiled}")(x, (8,), *parameters, 1e-6)
    applied = resolve(f"{NORMS}.{autograd}").apply(x, *parameters, (8,), 1e-6, True)
    for got in (out, applied, resolve(f"{NORMS}.{function}")(x, *parameters, (8,))):
        assert got.dtype == (torch.float32 if is_mixed else torch.bfloat16)
        close(got, want, 1e-5 if is_mixed else 4e-3)
    rows = x.double().flatten(0, 1)
    spread = rows.square().mean(1) if is_rms else rows.var(1, correction=0)
    for got, wanted in zip(statistics, [rows.mean(1), (spread + 1e-6).rsqrt()][is_rms:], strict=True):
        close(got, wanted)


def test_bad_norms_are_refused():
    with pytest.raises(ValueError, match=r"normalized_shape = .* is not the last axes"):
        resolve("apex.normalization.FusedLayerNorm")((2, 8))(torch.ones(4, 4))
    with pytest.raises(ValueError, match=r"weight must have shape \(2, 4\)"):
        resolve(f"{NORMS}.fused_rms_norm_affine")(torch.ones(2, 4), torch.ones(8), (2, 4))
    with pytest.raises(RuntimeError, match="elementwise_affine"):
        resolve("apex.normalization.MixedFusedRMSNorm")(8, elementwise_affine=False)
    with pytest.raises(ValueError, match="act must be"):
        resolve("apex.contrib.group_norm.GroupNorm")(2, 4, act="relu")


def test_the_norms_of_contrib():
    fast, x = randomise(resolve("apex.contrib.layer_norm.FastLayerNorm")(8, 0.1)), torch.randn(3, 8)
    want = expected(x, (8,), fast.weight, fast.bias, 0.1, False)
    close(fast(x), want)
    close(resolve("fast_layer_norm.ln_fwd")(x, fast.weight, fast.bias, 0.1)[0], want)
    group = randomise(resolve("apex.contrib.group_norm.GroupNorm")(2, 8, act="SiLU"))
    image = torch.randn(2, 8, 3, 3).half()
    assert group(image).dtype == torch.float16
    close(group(image), F.silu(F.group_norm(image.float(), 2, group.weight, group.bias)), 1e-3)


def test_dense_layers():
    x, first, second = torch.randn(3, 8), torch.nn.Linear(8, 6), torch.nn.Linear(6, 4)
    dense, double = (
        resolve("apex.fused_dense.FusedDense")(8, 6),
        resolve("apex.fused_dense.FusedDenseGeluDense")(8, 6, 4),
    )
    dense.load_state_dict(first.state_dict())
    pairs = {
        f"{name}{n}": each
        for n, layer in enumerate((first, second), 1)
        for name, each in layer.named_parameters()
    }
    double.load_state_dict(pairs)
    hidden = F.gelu(first(x), approximate="tanh")
    close(dense(x), first(x))
    close(double(x), second(hidden))
    results = resolve("fused_dense_cuda.linear_gelu_linear_forward")(x, *pairs.values())
    for got, want in zip(results, (hidden, second(hidden), first(x)), strict=True):
        close(got, want)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("name", "act"), [("none", torch.clone), ("relu", torch.relu), ("sigmoid", torch.sigmoid)]
)
def test_the_mlp_activates_its_last_layer_too(bias, name, act):
    layer, x = resolve("apex.mlp.MLP")([8, 6, 4], bias, name), torch.randn(5, 8)
    state, want = layer.state_dict(), x
    assert len(state) == 2 + 2 * bias
    for index in range(2):
        want = act(F.linear(want, state[f"weight_{index}"], state.get(f"bias_{index}")))
    close(layer(x), want)
    close(
        resolve("mlp_cuda.forward")(layer.bias, layer.activation, [x, *layer.weights, *layer.biases])[0], want
    )
