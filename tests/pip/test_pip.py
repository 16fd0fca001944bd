"""`offroad pip`, offline, into a fresh environment. No address here is ever fetched."""

import json
import os

import pytest
from packaging.specifiers import SpecifierSet
from support.pip import BROUGHT, Environment, wheel
from support.processes import OFFROAD, python, run, write

from offroad.pip import sources, wheels

CUDA_WHEEL = "flash_attn-2.6.3%2Bcu123torch2.4cxx11abiFALSE-cp310-cp310-linux_x86_64.whl"
NOWHERE = "file://localhost/no/such/folder"


@pytest.fixture
def env(tmp_path):
    return Environment(tmp_path)


def test_every_way_to_ask(env):
    wheel(env.folder, "host", "1.0", "helper", "xformers<0.0.30; extra == 'fast'")
    wheel(env.folder, "helper", "1.0", "causal_conv1d>=1.2,<1.5", "Flash-Attn>=2.1")
    wheel(env.folder, "xformers", "0.0.29", "torch==2.5.1")
    wheel(env.folder, "fla_core", "0.4.0")
    files = {
        "requirements.txt": "host[fast]\n-r more/gpu.txt\n-c more/limits.txt\nsgl-kernel; python_version < '3'\n",
        "more/gpu.txt": f"""
            {NOWHERE}/{CUDA_WHEEL}
            -e git+{NOWHERE}/state-spaces/mamba.git@v2.2.2#egg=mamba_ssm
            mamba-ssm[causal-conv1d]
            sageattention @ git+{NOWHERE}/fork.git
            git+{NOWHERE}/flash-attention.git#subdirectory=hopper
            fla-core
            flash-linear-attention==0.4.0
            """,
        "more/limits.txt": "causal-conv1d==1.4.0\n",
    }
    write(env.folder, files)
    before = [(env.folder / name).read_bytes() for name in files]
    env.pip("install", "--dry-run", "-r", "requirements.txt")
    assert env.installed() == {}
    said = env.pip("install", "--quiet", "--no-build-isolation", "-r", "requirements.txt").stderr
    assert f"for sageattention takes the place of git+{NOWHERE}/fork.git" in said and "are lost" in said
    stand_ins = {
        "flash_attn": "2.6.3",
        "flash_attn_3": "3.0.0",
        "causal_conv1d": "1.4.0",
        "mamba_ssm": "2.2.2",
    }
    stand_ins |= {"xformers": "0.0.29.99", "sageattention": "1.0.6", "flash_linear_attention": "0.4.0"}
    real = {"host": "1.0", "helper": "1.0", "fla_core": "0.4.0"}
    assert env.installed() == real | {name: f"{version}+offroad" for name, version in stand_ins.items()}
    assert [(env.folder / name).read_bytes() for name in files] == before
    env.plain_pip("check")
    assert {f"{name}.py" for name in BROUGHT} <= set(os.listdir(env.site))
    os.remove(f"{env.site}/transformers.py")  # the real one is imported below

    played = "from offroad.catalog import versions; print(versions.text('flash-attn'))"
    for options, version in (((), "2.6.3"), (("--as", "flash-attn==2.7.0"), "2.7.0")):
        assert (
            run(OFFROAD, "run", *options, "-c", played, env={"PYTHONPATH": env.site}).stdout
            == f"{version}+offroad\n"
        )
    python(
        """
        import importlib.util
        from transformers.utils import is_causal_conv1d_available, is_flash_attn_2_available
        assert not (importlib.util.find_spec("flash_attn") or is_flash_attn_2_available() or is_causal_conv1d_available())
        """,
        env={"PYTHONPATH": env.site},
    )


BACKEND = """
    import importlib.metadata, shutil

    def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
        assert importlib.metadata.version("flash-attn") == "2.5.8+offroad"
        shutil.copy("built/project-1.0-py3-none-any.whl", wheel_directory)
        return "project-1.0-py3-none-any.whl"
"""


def test_an_editable_project_and_its_build_requirements(env):
    table = (
        "[build-system]\nrequires = ['flash-attn==2.5.8']\nbuild-backend = 'backend'\nbackend-path = ['.']"
    )
    write(env.folder, {"pyproject.toml": table, "backend.py": BACKEND, "built/.keep": ""})
    wheel(env.folder / "built", "project", "1.0", f"flash-attn @ {NOWHERE}/{CUDA_WHEEL}")
    env.pip("install", "-e", ".")
    assert env.installed() == {"project": "1.0", "flash_attn": "2.6.3+offroad"}


def test_a_real_package_is_kept_only_if_it_works(env):
    wheel(env.folder, "flash_attn", "2.5.0")
    wheel(env.folder, "mamba_ssm", "2.0.0", source="import selective_scan_cuda")
    env.plain_pip("install", "flash-attn", "mamba-ssm")
    wheel(env.folder, "host", "1.0", "flash-attn==2.7.0")
    asked = ("flash-attn==2.6.3", f"{NOWHERE}/{CUDA_WHEEL}", "mamba-ssm>=2.2", "host")
    result = env.pip("install", "--upgrade", "--force-reinstall", *asked)
    assert env.installed() == {"flash_attn": "2.5.0", "host": "1.0", "mamba_ssm": "2.3.2+offroad"}
    assert "flash-attn 2.5.0 is installed and works" in result.stderr


def test_target_hashes_and_reports(env):
    write(env.folder, {"locked.txt": f"flash-attn==2.7.4.post1 --hash=sha256:{'0' * 64}"})
    arguments = ["install", "--target", "there", "--no-deps", "--quiet", "--report", "-", "-r", "locked.txt"]
    report = json.loads(run(OFFROAD, "pip", *arguments, cwd=env.folder, env=env.variables).stdout)
    assert [item["metadata"]["version"] for item in report["install"]] == ["2.7.4.post1+offroad"]
    assert os.listdir(env.folder / "there") == ["flash_attn-2.7.4.post1+offroad.dist-info"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["flash-attn", "absent"], 1), (["flash-attn<2", "flash-attn>2"], 1), (["--fast"], 2)],
)
def test_failures_are_pips_own(env, arguments, code):
    result = env.pip("install", *arguments, check=False)
    assert (result.returncode, env.installed()) == (code, {}) and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("specifier", "version"),
    [
        ("", "2.8.3+offroad"), ("<2.7", "2.6.3+offroad"), ("==2.5.*", "2.5.9.post1+offroad"),
        ("~=2.1.0", "2.1.0+offroad"), (">3", "3.1+offroad"), ("<1.0", "0.99+offroad"),
        ("==2.6.3+cu123", "2.6.3+cu123"), ("===2.6.3", "2.6.3"), ("==3.0.0b1", "3.0.0b1+offroad"),
        ("!=2.8.3", "2.7.4.post1+offroad"), ("<2,>2", None),
    ],
)  # fmt: skip
def test_versions(specifier, version):
    assert wheels.version_for("flash-attn", SpecifierSet(specifier)) == version


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("git+ssh://git@localhost/Dao-AILab/flash-attention.git@v2.5.8", ("flash-attn", "2.5.8")),
        ("https://localhost/a/causal-conv1d/archive/refs/tags/v1.4.0.zip", ("causal-conv1d", "1.4.0")),
        ("https://localhost/mamba_ssm-2.2.4.tar.gz#sha256=00", ("mamba-ssm", "2.2.4")),
        ("git+https://localhost/a/SageAttention@main", ("sageattention", None)),
        ("git+https://localhost/a/flash-attention#subdirectory=csrc/rotary", ("rotary-emb", None)),
        ("git+https://localhost/a/flash-attention#subdirectory=flash_attn/cute", None),
        ("git+https://localhost/mamba-org/mamba", None),
        ("git+https://localhost/a/ring-flash-attention", None),
        ("https://localhost/ring_flash_attn-0.1.8-py3-none-any.whl", None),
    ],
)
def test_addresses(url, source):
    assert sources.identify(url) == source


@pytest.mark.parametrize(
    "flags",
    [
        ["--config-settings", "--build-option=--cpp_ext", "--config-settings", "--build-option=--cuda_ext"],
        ["--global-option=--cpp_ext", "--global-option=--cuda_ext"],
    ],
    ids=["new", "old"],
)
def test_extensions_with_their_build_flags(env, flags):
    wheel(env.folder, "apex", "0.9.10.dev0", "pyramid")  # PyPI's is another project
    setup = (
        "from setuptools import setup\nsetup(name='rotary_emb', version='0.1', ext_modules=[CUDAExtension()])"
    )
    write(env.folder, {"csrc/rotary/setup.py": setup, "requirements.txt": "apex\nfast_hadamard_transform"})
    asked = [
        f"git+{NOWHERE}/NVIDIA/apex.git@23.05",
        f"git+{NOWHERE}/flash-attention#subdirectory=csrc/layer_norm",
    ]
    env.pip("install", "--no-build-isolation", *flags, *asked, "csrc/rotary", "-r", "requirements.txt")
    found = env.installed()
    assert found.pop("rotary_emb").startswith("0.1+fork")
    assert found == {
        "apex": "0.1+offroad",
        "dropout_layer_norm": "0.1+offroad",
        "fast_hadamard_transform": "1.1.0+offroad",
    }
