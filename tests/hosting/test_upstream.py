"""Against the real flash-attn and vLLM packages, which `make test` installs under build/upstream."""

import ast
import inspect

import pytest
from support.processes import ROOT, hosted, write

import offroad
from offroad.hooks import catalog

UPSTREAM = ROOT / "build/upstream"
SOURCES = {
    "flash_attn.flash_attn_interface": "flash/flash_attn/flash_attn_interface.py",
    "flash_attn.bert_padding": "flash/flash_attn/bert_padding.py",
    "flash_attn.layers.rotary": "flash/flash_attn/layers/rotary.py",
    "flash_attn.ops.triton.rotary": "flash/flash_attn/ops/triton/rotary.py",
    "flash_attn_interface": "flash/hopper/flash_attn_interface.py",
    "vllm.vllm_flash_attn.flash_attn_interface": "vllm/vllm/vllm_flash_attn/flash_attn_interface.py",
}


@pytest.mark.parametrize("module", SOURCES)
def test_signatures(module):
    """Ours may have more parameters at the end, from later versions."""
    tree = ast.parse((UPSTREAM / SOURCES[module]).read_text())
    shared = [
        n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name in catalog.shim(module).__all__
    ]
    assert shared
    for node in shared:
        ours = list(inspect.signature(offroad.resolve(f"{module}.{node.name}")).parameters.values())
        names = [argument.arg for argument in node.args.args]
        assert [parameter.name for parameter in ours[: len(names)]] == names
        for parameter, default in zip(
            ours[len(names) - len(node.args.defaults) :], node.args.defaults, strict=False
        ):
            assert repr(parameter.default) == ast.unparse(default).replace("DEFAULT_FA_VERSION", "2")


def test_flash_attn_without_its_extension():
    hosted(
        """
        import torch, offroad, flash_attn
        x = torch.randn(1, 3, 2, 8)
        torch.testing.assert_close(flash_attn.flash_attn_func(x, x, x, causal=True)[:, 0], x[:, 0])
        assert "flash_attn_2_cuda" in offroad.report()["patches"][0]["reason"]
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

        qkv, mask = torch.randn(2, 7, 3, 2, 16), torch.rand(2, 7) < 0.6
        for options in ({}, {"interleaved": True, "scale_base": 32}):
            ours = offroad.resolve("flash_attn.layers.rotary.RotaryEmbedding")(8, **options)
            torch.testing.assert_close(*(layer(qkv.clone(), None, 3) for layer in (ours, RotaryEmbedding(8, **options))))
        ours = offroad.resolve("flash_attn.bert_padding.unpad_input")
        torch.testing.assert_close(ours(qkv, mask), bert_padding.unpad_input(qkv, mask))
        """,
        env={"PYTHONPATH": f"{UPSTREAM / 'flash'}:{tmp_path}:{ROOT / 'tests'}"},
    )
