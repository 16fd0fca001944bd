"""`--weights`, through models and loaders as programs use them."""

import copy
import ctypes
import gc
import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from patches import decoding_models
from support.processes import OFFROAD, run
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import offroad

WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "vocab_size": 300,
    "initializer_range": 0.05,
}
MODELS = {
    "llama": WIDE | {"tie_word_embeddings": True},
    "qwen3_moe": WIDE | {"moe_intermediate_size": 128},
    "gpt_oss": WIDE,
    "gpt2": {"n_embd": 256, "vocab_size": 300, "initializer_range": 0.05},
}


def install(weights):
    with warnings.catch_warnings(action="ignore"):  # that transformers is already imported
        offroad.install(weights=weights)


@pytest.fixture(autouse=True)
def _uninstalled():
    with torch.no_grad():
        yield
    offroad.uninstall()


def is_rounded(weight):
    return hasattr(weight, "store") and not isinstance(weight.store.values, torch.Tensor)


def floats(weight):
    return weight + 0


def error(got, want):
    return (got.float() - want.float()).norm() / want.float().norm()


def said(target):
    return {row["target"]: row["reason"] for row in offroad.report()["patches"]}[target]


@pytest.fixture
def layer():
    install("int4")
    made = nn.Linear(256, 320)
    made(torch.ones(256))
    assert is_rounded(made.weight)
    return made


@pytest.mark.parametrize(("weights", "most"), [("int8", 0.01), ("int4", 0.1)])
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_is_rounded_as_it_loads(name, weights, most, tmp_path, calls):
    plain = decoding_models.build(name, **MODELS[name])
    plain.save_pretrained(tmp_path)
    twin, prompts = copy.deepcopy(plain), decoding_models.prompts(7, 4)
    install(weights)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    large = [x for x in model.parameters() if x.numel() >= 1 << 16]
    assert sum(map(is_rounded, large)) >= len(large) - 1 > 3  # the last waits for the first call
    options = {
        "max_new_tokens": 9,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    got = model.generate(**prompts, **options)
    assert all(map(is_rounded, large)) and calls()["decode_step", "native"] == 7
    assert "which saves" in said(f"weights.{type(model).__name__}")

    state = model.state_dict()
    offroad.uninstall()
    for key, original in plain.state_dict().items():
        assert (state[key].shape, state[key].dtype) == (original.shape, original.dtype)
        assert torch.equal(state[key], original) or error(state[key], original) < most
    twin.load_state_dict(state)  # the same values, as floats, with torch's kernels
    assert_close(got.logits, twin.generate(**prompts, **options).logits, atol=1e-4, rtol=1e-4)


def test_raw_parameters_are_rounded_by_their_first_product(calls):
    install("int8")
    shapes = {"rows": (320, 256), "columns": (256, 320), "stacked": (3, 256, 128), "table": (300, 256)}
    originals = {name: torch.randn(shape) for name, shape in shapes.items()}
    weights = nn.ParameterDict({name: nn.Parameter(x.clone()) for name, x in originals.items()})
    x = torch.randn(3, 5, 256)

    def uses(w):
        return (
            F.linear(x, w["rows"]),
            x @ w["rows"][64:128].T,
            w["rows"] @ x[0].T,
            x @ w["columns"],
            torch.einsum("btd,dn->btn", x, w["columns"]),
            torch.bmm(x, w["stacked"]),
            x[0] @ w["stacked"][2],
            x[0] + w["table"][:5],
        )

    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            got = uses(weights)
        assert_close(got, uses({name: floats(w) for name, w in weights.items()}), atol=1e-3, rtol=1e-4)
    assert calls()["linear", "native"] == 3 * 7
    assert [name for name, w in weights.items() if not is_rounded(w)] == ["table"]
    assert torch.equal(weights["table"], originals["table"])
    assert all(error(weights[name], originals[name]) < 0.01 for name in shapes)


def write_through_a_pointer(w, delta):
    first = ctypes.c_float.from_address(w.data_ptr())
    first.value += delta[0, 0].item()
    w.view(-1)[1:] += delta.view(-1)[1:]


def write_through_an_alias(w, delta):
    alias = torch.empty(0)
    alias.data = w.data
    alias.add_(delta)


WRITES = {
    "add_": lambda w, delta: w.add_(delta),
    "data": lambda w, delta: setattr(w, "data", w.data + delta),
    "copy_": lambda w, delta: w.copy_(w + delta),
    "views": lambda w, delta: [
        row.add_(part) for row, part in zip(w.data.T.chunk(2), delta.T.chunk(2), strict=True)
    ],
    "out": lambda w, delta: torch.add(w, delta, out=w),
    "numpy": lambda w, delta: w.detach().numpy().__iadd__(delta.numpy()),
    "pointer": write_through_a_pointer,
    "asarray": lambda w, delta: np.asarray(w.detach()).__iadd__(delta.numpy()),
    "dlpack": lambda w, delta: torch.from_dlpack(w.detach()).add_(delta),
    "shared memory": lambda w, delta: w.share_memory_().add_(delta),
    "set_": lambda w, delta: w.set_(w + delta),
    "foreach": lambda w, delta: torch._foreach_add_([w, w.clone()], [delta, delta]),
    "from a copy": lambda w, delta: w.copy_(w.clone() + delta),
    "an alias": write_through_an_alias,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_change_smaller_than_a_step_is_not_lost(layer, write):
    before, delta, x = floats(layer.weight), torch.randn(320, 256) * 1e-4, torch.randn(256)
    WRITES[write](layer.weight, delta)
    nn.Linear(256, 256)  # which rounds the weight that was written before it
    assert_close(layer(x), F.linear(x, before + delta, layer.bias))
    assert torch.equal(layer.weight, before + delta)
    assert any("floats again" in row["reason"] for row in offroad.report()["patches"])


def test_a_replacement_keeps_a_small_change(layer):
    want = layer.weight + 1e-4
    layer.weight = type(layer.weight)(want.clone(), requires_grad=False)
    layer(torch.ones(256))
    assert torch.equal(layer.weight, want)


def test_a_write_that_fails_changes_nothing(layer):
    want = floats(layer.weight)
    with pytest.raises(RuntimeError, match="must match"):
        layer.weight.copy_(torch.ones(3, 3))
    assert is_rounded(layer.weight) and torch.equal(layer.weight, want)


def test_a_write_to_the_tensor_that_it_was_made_from(layer):
    source, x = torch.randn(320, 256), torch.randn(256)
    layer.weight = nn.Parameter(source)
    layer(x)
    assert is_rounded(layer.weight)
    source.mul_(2)
    assert_close(layer(x), F.linear(x, source, layer.bias), atol=1e-4, rtol=1e-5)

    layer = nn.Linear(256, 320)
    layer.weight = nn.Parameter(source := source.clone())
    layer(x)
    source.mul_(2)
    del source
    with pytest.warns(RuntimeWarning, match="lacks that change"):
        layer(x)


def test_native_code_is_refused_its_address(layer):
    with (
        pytest.raises(NotImplementedError, match="--weights has rounded"),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.jit.save(torch.jit.trace(layer, torch.ones(256)), io.BytesIO())
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(layer.weight.data)


def test_an_infinity_keeps_a_weight_whole_until_it_is_overwritten(layer):
    layer.weight.copy_(want := torch.ones(320, 256).fill_diagonal_(-torch.inf))
    layer(torch.ones(256))
    assert torch.equal(layer.weight, want)
    layer.weight[:256] = 1
    layer(torch.ones(256))
    assert is_rounded(layer.weight)


def test_threads_load_at_once():
    def load(seed):
        new, made = torch.randn(512, 256, generator=torch.Generator().manual_seed(seed)), nn.Linear(256, 512)
        made.load_state_dict({"weight": new, "bias": torch.zeros(512)})
        return error(made(torch.eye(256)).T, new)

    install("int8")
    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(load, range(24))) < 0.01


def test_new_values_are_rounded_in_their_turn(layer):
    new, backup = torch.randn(320, 256), layer.weight.clone()
    layer.load_state_dict({"weight": new, "bias": layer.bias})
    layer.weight.data[:160].copy_(new[160:])
    layer(torch.ones(256))
    assert is_rounded(layer.weight) and error(layer.weight, new[160:].repeat(2, 1)) < 0.1
    layer.weight.copy_(backup)
    assert is_rounded(layer.weight) and torch.equal(layer.weight, backup)


def test_moves_casts_and_copies(layer, tmp_path):
    want, x = floats(layer.weight), torch.randn(2, 256)
    weight, twin = layer.weight, copy.deepcopy(layer)
    assert layer.cuda().to(torch.bfloat16).cpu().weight is weight and isinstance(weight, nn.Parameter)
    assert weight.dtype is torch.bfloat16 and is_rounded(weight) and is_rounded(twin.weight)
    assert error(layer(x.bfloat16()), twin(x)) < 0.01
    weight.zero_()
    assert torch.equal(twin.weight, want) and twin.weight.tolist() == want.tolist()
    with torch.autocast("cuda"):
        assert twin.cuda()(x.cuda()).dtype is torch.float16
    assert_close(torch.compile(twin, backend="aot_eager", fullgraph=True)(x), twin(x))
    with torch.enable_grad():
        assert_close(torch.autograd.grad(twin(x.requires_grad_()).sum(), x)[0], want.sum(0).expand(2, -1))

    torch.save(twin.state_dict(), saved := io.BytesIO())
    safetensors.torch.save_file(twin.state_dict(), tmp_path / "file")
    for state in (torch.load(io.BytesIO(saved.getvalue())), safetensors.torch.load_file(tmp_path / "file")):
        assert type(state["weight"]) is torch.Tensor and torch.equal(state["weight"], want)
    twin(x)
    assert is_rounded(twin.weight)
    assert torch.equal(twin.double().weight, want.double())


def test_a_rounded_model_can_be_saved(tmp_path):
    install("int8")
    model = decoding_models.build("llama", **MODELS["llama"])
    model.save_pretrained(tmp_path)
    want = {key: floats(x) for key, x in model.state_dict().items()}
    offroad.uninstall()
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), want)


def test_a_terminal_shows_the_progress(layer, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    gc.collect()  # of other tests' placeholders
    model = nn.Sequential(*(nn.Linear(500, 500, bias=False, device="meta") for _ in range(4)))
    model.load_state_dict({f"{i}.weight": torch.ones(500, 500) for i in range(4)}, assign=True)
    model(torch.ones(500))
    shown = capsys.readouterr().err
    assert "[##########          ] 2 of 4 MB" in shown and shown.endswith("\r\x1b[K\r")


def test_transformers_loads_one_weight_at_a_time(monkeypatch):
    monkeypatch.delenv("HF_DEACTIVATE_ASYNC_LOAD", raising=False)
    install("int8")
    assert transformers.core_model_loading.is_env_variable_true("HF_DEACTIVATE_ASYNC_LOAD")
    offroad.uninstall()
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_it_is_off_unless_asked_for():
    install(None)
    assert type(nn.Linear(512, 512).weight) is nn.Parameter
    with pytest.raises(ValueError, match="weights must be one of int8, int4"):
        offroad.install(weights="int3")
    assert "int8" in run(OFFROAD, "run", "--weights", "int3", "x.py", check=False).stderr


@pytest.mark.parametrize("writes", [0, 1])
def test_a_weight_that_is_rounded_inside_an_operator_follows_its_source(writes):
    source, x, layer = torch.randn(256, 256), torch.randn(2, 256), torch.nn.Linear(256, 256)
    for _ in range(writes):
        source.mul_(2)
    install("int8")
    layer.weight = torch.nn.Parameter(source)
    for _ in range(2):
        assert not torch.equal(x @ layer.weight.T, x @ source.T)  # it stays rounded
    source.neg_()
    torch.testing.assert_close(x @ layer.weight.T, x @ source.T)


def test_a_weight_follows_the_tensor_that_it_was_set_to():
    install("int8")
    source, x, layer = torch.randn(256, 256), torch.randn(2, 256), torch.nn.Linear(256, 256, bias=False)
    with torch.no_grad():
        layer.weight.set_(source)
        assert not torch.equal(layer(x), x @ source.T)
        source.neg_()
        torch.testing.assert_close(layer(x), x @ source.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_a_vocabulary_keeps_six_bits_in_int4(tied):
    install("int4")
    model = decoding_models.build("llama", **WIDE | {"vocab_size": 1100, "tie_word_embeddings": tied})
    tokens = torch.randint(1100, (1, 5))
    options = {
        "max_new_tokens": 10,
        "min_new_tokens": 10,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got = model.generate(tokens, do_sample=False, **options)
    assert "replayed" in said("steps.LlamaForCausalLM")
    assert model.get_input_embeddings().weight.store.values.nbytes == 1100 * (256 * 6.5 / 8 + 4)
    values = {name: floats(weight) for name, weight in model.state_dict().items()}
    offroad.uninstall()
    plain = decoding_models.build("llama", **WIDE | {"vocab_size": 1100, "tie_word_embeddings": tied})
    plain.load_state_dict(values)
    assert error(torch.stack(got.logits, 1), plain(got.sequences).logits[:, 4:-1]) < 1e-4
