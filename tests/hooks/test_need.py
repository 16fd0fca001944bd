"""apex is there for a program that needs it, and not for one that only looks for it."""

from support.processes import OFFROAD, install, run, write

from offroad.catalog import versions

# Each module sets `found`.
LOOKING = {
    "bare.py": "try:\n import apex\n found = True\nexcept ImportError:\n found = False",
    "amp.py": "try:\n from apex import amp\nexcept ImportError:\n amp = None\nfound = amp is not None",
    "spec.py": "import importlib.util\nfound = importlib.util.find_spec('apex') is not None",
    "compiled.py": "found = False\ntry:\n import fused_layer_norm_cuda\n found = True\nexcept Exception:\n pass",
    "fallback.py": """
        try:
            from apex.normalization import FusedLayerNorm as Norm
        except ImportError:
            from torch.nn import LayerNorm as Norm
        found = Norm.__name__ == "FusedLayerNorm"
    """,
    "helper.py": """
        def load():
            import apex
        try:
            found = load() is None
        except ImportError:
            found = False
    """,
    "listed.py": "from importlib import metadata\nfound = 'apex' in metadata.packages_distributions()",
}
NEEDING = {
    "plain.py": "from apex.normalization import FusedLayerNorm as Norm",
    "above.py": "try:\n from plain import Norm\nexcept Exception:\n Norm = None",
    "catch_all.py": """
        def main():
            from apex.normalization import FusedLayerNorm
            return FusedLayerNorm
        try:
            Norm = main()
        except Exception:
            Norm = "failed"
    """,
    "raising.py": """
        try:
            from apex.normalization import FusedLayerNorm as Norm
        except ImportError:
            raise RuntimeError("install apex")
    """,
    "complaining.py": """
        try:
            from apex.normalization.fused_layer_norm import FusedLayerNorm as Norm
        except ImportError:
            print("install apex")
            Norm = None
    """,
}
EACH_AFRESH = """
import importlib, sys
def afresh(name):
    for loaded in [each for each in sys.modules if each.startswith(("apex", "plain", "fused_"))]:
        del sys.modules[loaded]
    return importlib.import_module(name)
"""


def main(folder, source, *options):
    write(folder, LOOKING | NEEDING | {"main.py": EACH_AFRESH + source})
    return run(OFFROAD, "run", *options, "main.py", cwd=folder)


def test_only_a_program_with_no_other_way_finds_it(tmp_path):
    source = f"""
for name in {[name[:-3] for name in LOOKING]}:
    assert not afresh(name).found and "apex" not in sys.modules, name
import torch
from transformers.dynamic_module_utils import check_imports
check_imports("plain.py")  # as for a model's remote code
for name in {[name[:-3] for name in NEEDING]}:
    layer = afresh(name).Norm(8).cuda()
    torch.testing.assert_close(layer(x := torch.randn(2, 8).cuda()), torch.nn.functional.layer_norm(x, (8,)))
with torch.autocast("cuda", torch.bfloat16):  # unlike torch's own norm
    assert layer(x).dtype == torch.bfloat16
with torch.autocast("cpu"):
    assert layer(x).dtype == torch.float32
assert importlib.metadata.version("apex") == "0.1+offroad" and not afresh("amp").found

# Its name is still no sign of apex.amp, and those who need it share one package.
import apex.normalization, apex.contrib.layer_norm, pickle
from apex import mlp
import apex as again
assert again is apex and apex.mlp is mlp and apex.contrib.layer_norm.FastLayerNorm and apex.__spec__.origin
assert type(pickle.loads(b"capex.normalization\\nFusedRMSNorm\\n(I8\\ntR.")) is apex.normalization.FusedRMSNorm
for name in ("bare", "spec", "helper", "amp"):
    del sys.modules[name]
    assert not importlib.import_module(name).found, name

lock = importlib._bootstrap._get_module_lock("apex.fused_dense")  # as a thread that is importing it has
import apex
assert sys.modules["apex"] is apex
"""
    said = " ".join(main(tmp_path, source, "--report").stderr.split())
    assert "compiled.py:3 has its own way without fused_layer_norm_cuda" in said


def test_one_whose_wheel_is_installed_is_found(tmp_path):
    write(tmp_path, {f"apex-0.1+offroad.dist-info/{versions.STAND_IN_MARK}": ""})
    main(tmp_path, "assert afresh('spec').found and afresh('fallback').found and not afresh('amp').found")


def test_namesakes_and_broken_builds(tmp_path):
    """PyPI's apex is a web toolkit that no longer imports, and rotary_emb is a name that projects use."""
    install(tmp_path / "site", {"apex/__init__.py": "from pyramid.session import Gone"})
    write(tmp_path / "site", {"xentropy_cuda_lib.so": "no library"})
    files = {
        "rotary_emb.py": "def apply_rotary(x): return x + 1",
        "fused_dense_lib.py": "import helper_that_is_missing",
        "main.py": """
            import torch, rotary_emb, xentropy_cuda_lib
            from apex.normalization import FusedRMSNorm
            assert rotary_emb.apply_rotary(1) == 2 and not hasattr(rotary_emb.apply_rotary, "__wrapped__")
            torch.testing.assert_close(FusedRMSNorm(2, eps=0)(torch.tensor([3.0, -3])), torch.tensor([1.0, -1]))
            assert xentropy_cuda_lib.forward(torch.ones(1, 1), torch.tensor([0]), 0.0)[1].item() == 1
            import fused_dense_lib
        """,
    }
    result = run(
        OFFROAD,
        "run",
        "main.py",
        cwd=write(tmp_path, files),
        env={"PYTHONPATH": tmp_path / "site"},
        check=False,
    )
    assert result.stderr.endswith("No module named 'helper_that_is_missing'\n"), result.stderr
    assert all(f"offroad: {name} failed to import" in result.stderr for name in ("apex", "xentropy_cuda_lib"))
