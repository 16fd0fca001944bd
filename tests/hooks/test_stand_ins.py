"""Standing in for a package that is absent, broken or present; install, uninstall and resolve."""

import sys
import textwrap

import pytest
from support.processes import hosted, install, python

import offroad
from offroad.catalog import versions

RIGHT_ANSWER = """
import torch
q, k, v = torch.randn(3, 1, 4, 2, 8)
want = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
check = lambda out: torch.testing.assert_close(out, want.transpose(1, 2))
rows = lambda: __import__("offroad").report()["patches"]
patches = lambda: {row["target"]: row for row in rows() if not row["target"].startswith(("redirect", "torch."))}
"""


def program(source):
    return RIGHT_ANSWER + textwrap.dedent(source)


def test_absent():
    hosted(
        program("""
        import importlib.metadata as metadata, importlib.util, pickle, offroad
        assert metadata.version("flash_attn") == metadata.version("Flash-Attn") == "2.8.3+offroad"
        assert metadata.packages_distributions()["flash_attn_interface"] == ["flash-attn-3"]

        import flash_attn, flash_attn_interface, flash_attn_3.flash_attn_interface as newer, sgl_kernel.flash_attn
        from flash_attn.bert_padding import rearrange, unpad_input
        from flash_attn.layers.rotary import RotaryEmbedding
        from flash_attn.ops.triton.rotary import apply_rotary
        for module in (flash_attn, flash_attn.flash_attn_interface, flash_attn_interface, newer):
            check(module.flash_attn_func(q, k, v, causal=True))
            assert module.flash_attn_func is offroad.resolve(module.__name__ + ".flash_attn_func")
        check(sgl_kernel.flash_attn.flash_attn_with_kvcache(q, k, v, causal=True))
        from flash_attn.cute import flash_attn_func as fourth
        check(fourth(q, k, v, causal=True)[0])
        assert metadata.packages_distributions()["flash_attn"] == ["flash-attn"]  # transformers looks here
        assert flash_attn.__version__ == "2.8.3" and importlib.util.find_spec("flash_attn").origin
        assert pickle.loads(pickle.dumps(RotaryEmbedding(8))).dim == 8
        assert patches()["flash_attn"]["status"] == "applied"

        for missing in ("import flash_attn.nothing", "from flash_attn import Tensor", "import vllm",
                        "from sgl_kernel import nothing", "from flash_attn.bert_padding import nothing"):
            try:
                exec(missing)
            except ImportError:
                continue
            raise AssertionError(missing)
        """)
    )


@pytest.mark.parametrize(
    "failure", ["import flash_attn_2_cuda", "raise OSError('undefined symbol')", "exit(1)"]
)
def test_broken(failure, tmp_path):
    files = {
        "flash_attn/__init__.py": "from . import bert_padding, flash_attn_interface\n" + failure,
        "flash_attn/bert_padding.py": "unpad_input = 'partial'",
        "flash_attn/flash_attn_interface.py": "def flash_attn_func(q, k, v): pass",
        "flash_attn-2.5.0.dist-info/METADATA": "Name: flash-attn\nVersion: 2.5.0\n",
    }
    hosted(
        program("""
        import importlib.metadata
        assert importlib.metadata.version("flash-attn") == "2.8.3+offroad"
        from flash_attn.bert_padding import unpad_input
        from flash_attn import flash_attn_func
        check(flash_attn_func(q, k, v, causal=True))
        assert callable(unpad_input) and importlib.metadata.version("flash-attn") == "2.8.3+offroad"
        assert list(patches()) == ["flash_attn"] and "failed to import" in patches()["flash_attn"]["reason"]
        """),
        env={"PYTHONPATH": install(tmp_path, files)},
    )


PRESENT = {
    "flash_attn/__init__.py": "__version__ = '2.5.0'\nfrom flash_attn.flash_attn_interface import flash_attn_func",
    # An older order of arguments, with no softcap.
    "flash_attn/flash_attn_interface.py": """
        def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
                            alibi_slopes=None):
            return "vendor"
        """,
    "flash_attn/bert_padding.py": "unpad_input = 'theirs'",
    "flash_attn/layers/__init__.py": "",
    "flash_attn/layers/rotary.py": "import a_missing_triton",
}


def test_present(tmp_path):
    hosted(
        program("""
        import inspect, offroad, flash_attn.bert_padding, flash_attn.layers.rotary
        from flash_attn import flash_attn_func
        from torch._subclasses import FakeTensorMode
        assert (flash_attn.__version__, flash_attn.bert_padding.unpad_input) == ("2.5.0", "theirs")
        assert flash_attn.layers.rotary.RotaryEmbedding is offroad.resolve("flash_attn.layers.rotary.RotaryEmbedding")
        assert "softcap" not in inspect.signature(flash_attn_func).parameters
        check(flash_attn_func(q, k, v, 0.0, None, True, (-1, -1), torch.zeros(2)))
        check(torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")(q, k, v, causal=True))

        with FakeTensorMode():
            cuda = torch.empty(1, 4, 2, 8, device="cuda")
            assert flash_attn_func(cuda, cuda, cuda) == "vendor"
            offroad.install(backend="portable")
            assert flash_attn_func(cuda, cuda, cuda).shape == cuda.shape
        """),
        env={"PYTHONPATH": install(tmp_path, PRESENT)},
    )


def test_late_install_rebinds_copies_and_uninstall_restores_them(tmp_path):
    python(
        program("""
        import offroad, pytest
        from flash_attn import flash_attn_func as copy
        with pytest.warns(RuntimeWarning, match="after flash_attn had been imported.*offroad run"):
            offroad.install()
        check(copy(q, k, v, causal=True))
        assert list(patches()) == [
            "flash_attn.flash_attn_interface.flash_attn_func", "flash_attn (cpu, float32, head size 8)"]
        offroad.uninstall()
        assert copy(q, k, v) == "vendor" and rows() == []
        """),
        env={"PYTHONPATH": install(tmp_path, PRESENT)},
    )


def test_drift_is_loud(tmp_path):
    files = {"flash_attn_interface.py": "def flash_attn_func(q, k, v, sink_token_length=0): return 'vendor'"}
    result = hosted(
        program("""
        from flash_attn_interface import flash_attn_func
        assert flash_attn_func(q, k, v) == "vendor"
        assert patches()["flash_attn_interface.flash_attn_func"]["status"] == "drifted"
        """),
        env={"PYTHONPATH": install(tmp_path, files)},
    )
    assert (
        "did not patch flash_attn_interface.flash_attn_func" in result.stderr
        and "sink_token_length" in result.stderr
    )


def test_flash_attention_4_stays_importable(tmp_path):
    hosted(
        "import flash_attn.cute; assert flash_attn.cute.real and flash_attn.flash_attn_func",
        env={"PYTHONPATH": install(tmp_path, {"flash_attn/cute/__init__.py": "real = True"})},
    )


def test_a_broken_flash_attention_4_is_replaced(tmp_path):
    files = {
        "flash_attn/cute/__init__.py": "from .interface import BlockScales, flash_attn_func",
        "flash_attn/cute/interface.py": "import a_missing_cutlass",
    }
    hosted(
        program(
            "from flash_attn.cute import flash_attn_func; check(flash_attn_func(q, k, v, causal=True)[0])"
        ),
        env={"PYTHONPATH": install(tmp_path, files)},
    )


def test_install_and_uninstall_repeat():
    python(
        program("""
        import importlib.metadata, os, sys, warnings, offroad, pytest
        warnings.simplefilter("error")
        before = list(sys.meta_path), dict(os.environ)
        offroad.uninstall()
        for backend in ("portable", "native"):
            offroad.install(backend=backend)
            offroad.install()
            from flash_attn.flash_attn_interface import flash_attn_func
            check(flash_attn_func(q, k, v, causal=True))
            offroad.uninstall()
            assert (sys.meta_path, os.environ) == before
            with pytest.raises(ImportError):
                import flash_attn.flash_attn_interface
            with pytest.raises(importlib.metadata.PackageNotFoundError):
                importlib.metadata.version("flash-attn")
        assert [(row["backend"], row["count"]) for row in offroad.report()["calls"]] == [("native", 1), ("portable", 1)]
        """)
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"backend": "quantum"}, ValueError),
        ({"speed": 11}, TypeError),
        ({"as_": "flash-attn"}, ValueError),
        ({"fast_linear": "no"}, TypeError),
    ],
)
def test_bad_options_change_nothing(options, error):
    before = list(sys.meta_path)
    with pytest.raises(error, match=next(iter(options))):
        offroad.install(**options)
    assert sys.meta_path == before


@pytest.mark.parametrize(
    ("version", "is_older"),
    [("2.6.3", True), ("2.7", False), ("2.7.0.post2", False), ("2.7.0b1", True), ("2.10.0+cu12", False)],
)
def test_order_of_versions(version, is_older):
    versions.choose(versions.parse(f"flash-attn=={version}"))
    try:
        assert versions.is_before("flash-attn", 2, 7) == versions.is_before("flash-attn", 2, 7, 0) == is_older
    finally:
        versions.choose({})


def test_resolve_never_imports_upstream(tmp_path):
    python(
        "import offroad; offroad.resolve('vllm.vllm_flash_attn.layers.rotary.apply_rotary_emb')",
        env={"PYTHONPATH": install(tmp_path, {"vllm/__init__.py": "exit(1)", "flash_attn.py": "exit(1)"})},
    )


@pytest.mark.parametrize(
    "name",
    [
        "",
        "flash_attn",
        "flash_attn.nothing",
        "flash_attn.bert_padding.torch",
        "os.path.join",
        "_flash.NAMES",
        "..x",
    ],
)
def test_resolve_refuses(name):
    with pytest.raises(LookupError):
        offroad.resolve(name)


def test_a_vendored_wrapper_gets_the_extension_but_a_broken_package_does_not(tmp_path):
    files = {
        "causal_conv1d_cuda.py": "raise ImportError('libcudart.so.12')",
        "causal_conv1d/__init__.py": "import causal_conv1d_cuda\ncausal_conv1d_fn = None",
    }
    hosted(
        """
        import sys, torch, torch.nn.functional as F, offroad
        import causal_conv1d_cuda as extension, causal_conv1d
        assert causal_conv1d.causal_conv1d_fn is offroad.resolve("causal_conv1d.causal_conv1d_fn")
        assert sys.modules["causal_conv1d_cuda"] is extension

        x, weight, bias = torch.randn(2, 8, 6), torch.randn(8, 3), torch.randn(8)
        want = F.silu(F.conv1d(F.pad(x, (2, 0)), weight[:, None], bias, groups=8))
        out, final = torch.empty_like(x), torch.empty(2, 8, 2)
        for rest in ((), (None,), (None, None, None), (None, None, out, final)):
            torch.testing.assert_close(extension.causal_conv1d_fwd(x, weight, bias, *rest, True), want)
        torch.testing.assert_close((out, final), (want, x[..., -2:]))
        out = torch.empty(2, 8, 1)
        for rest in ((True,), (True, None), (True, None, None), (out, True, None, None)):
            got = extension.causal_conv1d_update(x[..., 5:], x[..., 2:5].clone(), weight, bias, *rest)
            torch.testing.assert_close(got, want[..., 5:])
        assert got is out
        """,
        env={"PYTHONPATH": install(tmp_path, files)},
    )
