"""Against the real packages that offroad stands in for."""

import ast
import inspect

import pytest
import torch
from support.processes import ROOT, UPSTREAM, hosted, write

import offroad
from offroad import shims

SOURCES = {
    "flash_attn.flash_attn_interface": "flash/flash_attn/flash_attn_interface.py",
    "flash_attn.bert_padding": "flash/flash_attn/bert_padding.py",
    "flash_attn.layers.rotary": "flash/flash_attn/layers/rotary.py",
    "flash_attn.ops.triton.rotary": "flash/flash_attn/ops/triton/rotary.py",
    "flash_attn_interface": "flash/hopper/flash_attn_interface.py",
    "vllm.vllm_flash_attn.flash_attn_interface": "vllm/vllm/vllm_flash_attn/flash_attn_interface.py",
    "causal_conv1d.causal_conv1d_interface": "conv/causal_conv1d/causal_conv1d_interface.py",
    "causal_conv1d.causal_conv1d_varlen": "conv/causal_conv1d/causal_conv1d_varlen.py",
    "vllm_ascend._310p.ops.causal_conv1d": "ascend/vllm_ascend/_310p/ops/causal_conv1d.py",
    **{
        f"fla.{name}": f"fla/fla/{name.replace('.', '/')}.py"
        for name in (
            "ops.gated_delta_rule.chunk", "ops.gated_delta_rule.fused_recurrent", "modules.norm.l2norm",
            "modules.norm.fused_norm_gate", "modules.norm.layernorm_gated",
        )
    },
}  # fmt: skip


@pytest.mark.parametrize("module", SOURCES)
def test_signatures(module):
    """Ours may have more parameters at the end, from later versions."""
    tree = ast.parse((UPSTREAM / SOURCES[module]).read_text())
    shared = [n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name in shims.load(module).__all__]
    if module == "flash_attn_interface":  # these have a beta's form there, which the next test calls
        shared = [node for node in shared if not node.name.startswith("_")]
    assert shared
    for node in shared:
        ours = list(inspect.signature(offroad.resolve(f"{module}.{node.name}")).parameters.values())
        names = [argument.arg for argument in node.args.args]
        assert [parameter.name for parameter in ours[: len(names)]] == names
        for parameter, default in zip(
            ours[len(names) - len(node.args.defaults) :], node.args.defaults, strict=False
        ):
            assert repr(parameter.default) == ast.unparse(default).replace("DEFAULT_FA_VERSION", "2").replace(
                "PAD_SLOT_ID", "-1"
            )


@pytest.mark.parametrize("by_name", [False, True])
def test_flash_attention_3s_private_functions_take_a_betas_arguments(by_name):
    tree = ast.parse((UPSTREAM / SOURCES["flash_attn_interface"]).read_text())

    def call(name, **given):
        [spec] = [node.args for node in tree.body if getattr(node, "name", "") == name]
        names = [argument.arg for argument in spec.args]
        defaults = zip(names[::-1], map(ast.literal_eval, spec.defaults[::-1]), strict=False)
        values = dict.fromkeys(names) | dict(defaults) | given
        function = offroad.resolve(f"flash_attn_interface.{name}")
        return function(**values) if by_name else function(*values.values())

    q, k, v, dout = torch.randn(4, 1, 6, 2, 8).unbind()
    given = {"q": q, "k": k, "v": v, "softmax_scale": 0.3, "causal": True, "window_size": (2, 0)}
    out, lse, *_ = call("_flash_attn_forward", **given)
    gradients = call("_flash_attn_backward", dout=dout, out=out, softmax_lse=lse, **given)[:3]

    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    mask = torch.ones(6, 6).tril().triu(-2).bool()
    heads = (x.transpose(1, 2) for x in inputs)
    want = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=0.3).transpose(1, 2)
    torch.testing.assert_close((out, *gradients), (want, *torch.autograd.grad(want, inputs, dout)))


def test_flash_attn_without_its_extension():
    hosted(
        """
        import torch, offroad, flash_attn
        x = torch.randn(1, 3, 2, 8)
        torch.testing.assert_close(flash_attn.flash_attn_func(x, x, x, causal=True)[:, 0], x[:, 0])
        rows = [row for row in offroad.report()["patches"] if row["target"].startswith("flash_attn")]
        assert "flash_attn_2_cuda" in rows[0]["reason"]
        """,
        env={"PYTHONPATH": UPSTREAM / "flash"},
    )


def test_flash_attn_that_imports(tmp_path):
    """An empty extension module lets the real Python layer load, as on a machine with no GPU."""
    write(tmp_path, {"flash_attn_2_cuda.py": ""})
    hosted(
        """
        import pkgutil, torch, offroad, flash_attn
        from flash_attn import bert_padding
        from flash_attn.layers.rotary import RotaryEmbedding
        from support import golden

        assert flash_attn.__version__ == "2.8.3.post2" and RotaryEmbedding.__module__ == "flash_attn.layers.rotary"
        for path in golden.cases("attention"):
            if golden.load(path)[0]["call"].startswith("flash_attn."):
                golden.check(path, find=pkgutil.resolve_name)
        assert {row["status"] for row in offroad.report()["patches"]} == {"applied"}

        torch.manual_seed(0)
        qkv, mask = torch.randn(2, 7, 3, 2, 16), torch.rand(2, 7) < 0.6
        for options in ({}, {"interleaved": True, "scale_base": 32}):
            ours = offroad.resolve("flash_attn.layers.rotary.RotaryEmbedding")(8, **options)
            torch.testing.assert_close(*(layer(qkv.clone(), None, 3) for layer in (ours, RotaryEmbedding(8, **options))))
        ours = offroad.resolve("flash_attn.bert_padding.unpad_input")
        torch.testing.assert_close(ours(qkv, mask), bert_padding.unpad_input(qkv, mask))
        """,
        env={"PYTHONPATH": f"{UPSTREAM / 'flash'}:{tmp_path}:{ROOT / 'tests'}"},
    )


@pytest.mark.parametrize(
    ("paths", "kept"),
    [((), False), (("conv", "fla"), False), (("conv", "fla", "triton"), True)],
    ids=["absent", "broken", "present"],
)
def test_causal_conv1d_and_fla(tmp_path, paths, kept):
    write(tmp_path, {"causal_conv1d_cuda.py": ""} if kept else {})
    hosted(
        f"""
        import pkgutil, torch, offroad, causal_conv1d
        from importlib.metadata import version
        from fla.modules import FusedRMSNormGated
        from fla.modules.layernorm_gated import LayerNormFn
        from fla.ops import gated_delta_rule
        from support import golden

        assert version("causal-conv1d").startswith("1.7.0") and version("fla-core").startswith("0.6.0")
        assert FusedRMSNormGated.__module__.startswith("fla.") == hasattr(causal_conv1d, "cpp_functions") == {kept}
        for path in golden.cases("recurrent"):
            if path.name.startswith(("pkg", "fla")):
                golden.check(path, find=pkgutil.resolve_name)
        torch.manual_seed(0)
        x, z = torch.randn(2, 3, 8)
        want = torch.rms_norm(x, [8], eps=1e-5) * z * z.sigmoid()
        torch.testing.assert_close(FusedRMSNormGated(8)(x, z), want)
        torch.testing.assert_close(LayerNormFn.apply(x, torch.ones(8), None, z, 1e-5, None, True, True), want)
        assert {{row["status"] for row in offroad.report()["patches"]}} == {{"applied"}}

        if {kept}:  # upstream's own plain torch versions
            q, k, v = torch.randn(3, 2, 70, 2, 16) / 4
            g, beta = -torch.rand(2, 70, 2), torch.rand(2, 70, 2)
            want = gated_delta_rule.naive_recurrent_gated_delta_rule(q, k, v, beta=beta, g=g, output_final_state=True)
            torch.testing.assert_close(gated_delta_rule.chunk_gdn(q, k, v, g, beta, output_final_state=True), want)
            x, weight = torch.randn(2, 8, 9), torch.randn(8, 3)
            want = causal_conv1d.causal_conv1d_interface.causal_conv1d_ref(x, weight, activation="silu")
            torch.testing.assert_close(causal_conv1d.causal_conv1d_fn(x, weight, activation="silu"), want)
        """,
        env={
            "PYTHONPATH": ":".join(map(str, [*(UPSTREAM / path for path in paths), tmp_path, ROOT / "tests"]))
        },
    )
