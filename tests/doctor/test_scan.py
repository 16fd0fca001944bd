"""`offroad doctor PATH` on projects made here. tests/programs/test_doctor.py has the real ones."""

import json
import os
import shlex
from pathlib import Path

import pytest
from support.processes import OFFROAD, run, write

from offroad.cli import main
from offroad.doctor.project import files, scan


def seen(path):
    return {(row["file"], row["line"], row["status"], row["what"]) for row in scan(path)["findings"]}


# Each line ends in the status that it should get.
PROGRAM = """\
import torch, torch.nn as nn
import flash_attn as fa  # covered
from flash_attn.bert_padding import (
    pad_input,  # covered
    nothing,  # not covered
)
from torch.cuda import amp, list_gpu_processes  # not covered
from apex.normalization import FusedLayerNorm  # covered
from apex import amp as apex_amp  # not covered
from natten import na2d  # not covered
from dropout_layer_norm import dropout_add_ln_bwd  # optional
try:
    import transformer_engine.pytorch as te  # optional
except ImportError:
    print("no Transformer Engine")
import triton  # missing
from . import flash_attn
"x.cuda() in a string"  # and torch.cuda.synchronize() in a comment
device = torch.device(f"cuda:{0}")  # covered
if device.type == "cuda" and torch.cuda.is_available(): pass
assert torch.zeros(1).is_cuda  # covered
fa.flash_attn_func(1, 2, 3, causal=True)  # covered
fa.flash_attn_func(1, 2, 3, warp=9)  # not covered
fa.models.gpt  # not covered
te.Linear(1, 1)
nn.Linear(1, 1).cuda()  # covered
torch.zeros(1, pin_memory=False)
torch.cuda.Stream().wait_stream  # covered
torch.cuda.memory._dump_snapshot()  # not covered
with amp.autocast(): pass  # covered
torch.distributed.init_process_group("nccl")  # covered
@triton.jit
def kernel(): pass  # covered
from torchvision.ops import StochasticDepth  # missing
torch.polar(x, y)  # covered
import unheard_of  # unknown
open("ran", "w")
"""


def test_each_line_gets_its_status_and_nothing_runs(tmp_path):
    write(tmp_path, {"main.py": PROGRAM, "packaging.py": "open('ran', 'w')", "torch.py": "open('ran', 'w')"})
    result = json.loads(run(OFFROAD, "doctor", ".", "--json", cwd=tmp_path).stdout)
    order = ["covered", "slow", "missing", "optional", "unknown", "not covered"]
    worst = {
        row["line"]: row["status"]
        for row in sorted(result["findings"], key=lambda row: order.index(row["status"]))
    }
    ends = {number: line.rpartition("  # ")[2] for number, line in enumerate(PROGRAM.splitlines(), 1)}
    assert worst == {number: status for number, status in ends.items() if status in order}
    assert not result["ok"] and result["commands"] == [
        "offroad pip install torchvision triton",
        "offroad run --report --device cpu main.py",
    ]
    assert not (tmp_path / "ran").exists()


def test_requirements_wherever_they_are(tmp_path):
    cells = [
        {"cell_type": "markdown", "source": ["pip install apex"]},
        {"cell_type": "code", "source": ["%pip install -q xformers\n", "x = y.cuda()\n", "assert x.is_cuda"]},
    ]
    project = {
        "requirements.txt": "numpy\n# apex\nflash_attn==2.5.8 ; os_name == 'posix'\ntorch==2.1.0+cu118\ntorch>=2.1\n",
        "requirements/gpu.txt": "-e git+https://localhost/state-spaces/mamba@v2.2.2#egg=mamba_ssm\ncupy-cuda12x\n",
        "pyproject.toml": '[project]\nname = "triton"\ndependencies = ["rich", "causal-conv1d>=1.4"]\n'
        'description = "apex"\n[tool.poetry.dependencies]\ntriton = "^3"\ntorch = "^1.13"',
        "x_env.yml": "dependencies:\n  - pytorch::pytorch=2.1.0=py3.10_cuda11.8\n  - cupy\n",
        "more/Requirements.TXT": "apex; python_version < '3'\npycuda; python_version >= '3'\n",
        "setup.cfg": "[metadata]\nname = apex\n[options.extras_require]\nfast =\n    natten\n",
        "setup.py": "setup(install_requires=[\n'sageattention',\n])",
        "environment.yml": "dependencies:\n  - pip:\n    - flash-attn\n",
        "Dockerfile": "RUN echo apex && pip install numpy \\\n  fla-core\n",
        "demo.ipynb": json.dumps({"cells": cells}),
        "csrc/a.cu": "",
        "csrc/b.cu": "",
    }
    assert seen(write(tmp_path, project)) == {
        ("requirements.txt", 3, "covered", "requirement flash-attn==2.5.8"),
        ("requirements.txt", 4, "covered", "requirement torch==2.1.0"),
        ("requirements/gpu.txt", 1, "covered", "requirement mamba-ssm==2.2.2"),
        ("requirements/gpu.txt", 2, "not covered", "requirement cupy-cuda12x"),
        ("pyproject.toml", 3, "covered", "requirement causal-conv1d"),
        ("pyproject.toml", 6, "covered", "requirement triton"),
        ("pyproject.toml", 7, "covered", "requirement torch"),
        ("x_env.yml", 2, "covered", "requirement torch==2.1.0"),
        ("x_env.yml", 3, "not covered", "requirement cupy"),
        ("more/Requirements.TXT", 2, "not covered", "requirement pycuda"),
        ("setup.cfg", 5, "optional", "requirement natten"),
        ("setup.py", 2, "covered", "requirement sageattention"),
        ("environment.yml", 3, "covered", "requirement flash-attn"),
        ("Dockerfile", 2, "covered", "requirement fla-core"),
        ("demo.ipynb", 1, "covered", "requirement xformers"),
        ("demo.ipynb", 2, "covered", ".cuda()"),
        ("demo.ipynb", 3, "not covered", "a check for CUDA"),
        ("csrc/a.cu", 1, "slow", "CUDA source, and 1 more beside it"),
    }
    assert {row.get("cell") for row in scan(tmp_path / "demo.ipynb")["findings"]} == {2}


def test_ranges_and_addresses(tmp_path):
    overruled = [
        "torch==2.13.0+cu128",
        "torch<2.9",
        "torch~=2.4.0",
        "torch>=2.0, <=2.3.1",
        "torch==2.4.*",
        "torch<2",
        "torchvision==0.19.0",
    ]
    blocked = [
        "git+https://localhost/NVlabs/nvdiffrast.git@main",
        "-e git+https://localhost/a/b#egg=transformer_engine",
    ]
    fine = [
        "torch<2.9.1",
        "torch~=2.4",
        "torch==2.*",
        "torch<3",
        "torch!=2.1.0",
        "torch",
        "torchvision==0.24.0",
    ]
    fine += ["torch>=2; python_version<'3'", "git+https://localhost/apex/other.git"]
    lines = [*overruled, *blocked, *fine, "git+https://localhost/me/flash-attention@fix"]
    *rows, fork = scan(write(tmp_path, {"requirements.txt": "\n".join(lines)}))["findings"]
    assert [(lines[row["line"] - 1], row["status"]) for row in rows] == [
        *((line, "covered") for line in overruled),
        *((line, "not covered") for line in blocked),
    ]
    assert "changes are lost" in fork["detail"]


def test_the_commands_are_quoted_and_name_the_version_that_the_code_expects(tmp_path):
    source = "from flash_attn.bert_padding import unpad_input\na, b, c, d = unpad_input(x, mask)"
    root = write(
        tmp_path / "a b; c", {"infer.py": source, "requirements.txt": "flash-attn", "tools/x.py": ""}
    )
    assert list(map(shlex.split, scan(root)["commands"])) == [
        ["offroad", "pip", "install", "-r", str(root / "requirements.txt")],
        ["offroad", "run", "--report", "--as", "flash-attn==2.6.3", str(root / "infer.py")],
    ]


def test_awkward_files(tmp_path, capsys):
    line = "import flash_attn\n"
    readable = {
        "latin.py": f"# coding: latin-1 \xe9\n{line}".encode("latin-1"),
        "undeclared.py": f"# \xe9\n{line}".encode("latin-1"),
        "unknown.py": f"# coding: klingon\n{line}".encode(),
        "bom.py": f"\r\n{line}".encode("utf-8-sig"),
        "mac.py": f"pass\r{line}".encode(),
        "python2.py": f"print 'x'\n{line}".encode(),
        "nul.py": f"\0\n{line}".encode(),
        "deep.py": f"x = {'-' * 20000}1\n{line}".encode(),
        "odd \x1b[2J\udcff.py": f"\n{line}".encode(),
        "gbk.py": f"# 中文注释\n{line}".encode("gbk"),
        "sjis.py": f"# 日本語の表\n{line}".encode("shift_jis"),
        "requirements.txt": "numpy\r\nflash-attn\r\n".encode("utf-16"),
    }
    for name, data in (readable | {"huge.py": b"#" * (5 << 20), "bad.ipynb": b"[1"}).items():
        (tmp_path / name).write_bytes(data)
    write(
        tmp_path, {"env/pyvenv.cfg": "", "env/a.py": line, ".git/a.py": line, "lib/site-packages/a.py": line}
    )
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.py").symlink_to("self.py")
    os.mkfifo(tmp_path / "pipe.py")

    assert {row[:2] for row in seen(tmp_path)} == {(name, 2) for name in readable}
    skipped = {os.path.basename(row["file"]) for row in scan(tmp_path)["skipped"]}
    assert skipped == {"huge.py", "bad.ipynb", "self.py", "pipe.py", "python2.py", "deep.py"}
    assert main(["doctor", str(tmp_path), "--all"]) == 0
    text = capsys.readouterr().out
    assert "  bom.py:2  flash_attn: offroad stands in" in text and "\x1b" not in text


def test_a_huge_tree_is_cut_short_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_FILES", 2)
    result = scan(write(tmp_path, dict.fromkeys(("a/deep.py", "y.py", "z.py"), "import flash_attn")))
    assert [row["file"] for row in result["findings"]] == ["y.py", "z.py"]
    assert "only its first 2 files" in result["skipped"][0]["reason"]


def test_float64_depends_on_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr("offroad.redirect.target.kind", lambda: "mps")
    write(tmp_path, {"rope.py": "import torch\nx.to(torch.float64)"})
    assert seen(tmp_path) == {("rope.py", 2, "not covered", "torch.float64")}


def test_bad_command_lines(tmp_path, capsys):
    assert main(["doctor", str(tmp_path / "absent")]) == 2 and "no such file" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["doctor", str(tmp_path), "--clear-probes"])


def test_the_summary_fits_a_screen_and_names_each_blocker_once(tmp_path, capsys):
    sources = {
        f"m{n:02}.py": f"import spconv.pytorch\nimport natten.a{n}\nimport unheard{n}" for n in range(60)
    }
    write(tmp_path, sources | {"requirements.txt": "natten", "n.py": "import torch_scatter, triton_kernels"})
    assert main(["doctor", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 24 and "covers all" not in text
    assert "natten (61), m00.py:2" in text and "spconv (60), m00.py:1" in text
    assert [text.count(name) for name in ("natten", "torch_scatter", "triton_kernels")] == [1, 1, 1]


def test_an_import_is_known_if_it_is_installed_required_or_the_projects_own(tmp_path):
    files = {
        "main.py": "import os, numpy, cv2, hydra, dotenv, PIL, helper, lib.part, unheard_of",
        "helper.py": "from flash_attn.models import gpt",
        "src/lib/part.py": "",
        "flash_attn/models/gpt.py": "",
        "requirements.txt": "opencv-python-headless\nhydra-core\npython-dotenv\ntorchvision",
    }
    assert {row for row in seen(write(tmp_path, files)) if row[2] != "covered"} == {
        ("main.py", 1, "unknown", "unheard_of")
    }
    assert not scan(tmp_path)["ok"]


def test_pkg_resources_needs_an_older_setuptools(tmp_path):
    result = scan(write(tmp_path, {"main.py": "import pkg_resources"}))
    assert "setuptools<82" in result["findings"][0]["detail"]
    assert result["commands"][0] == "offroad pip install 'setuptools<82'"


MAIN = "import torch\nif __name__ == '__main__':\n    "


@pytest.mark.parametrize(
    ("files", "commands"),
    [
        (
            {
                "README.md": "```\npython train.py\nCUDA_VISIBLE_DEVICES=0 python tools/go.py \\\n --words 'a b'\n```",
                "train.py": MAIN + "pass",
                "main.py": MAIN + "pass",
                "tools/go.py": MAIN + "torch.ones(1).cuda()",
                "demo.py": "device = 'cuda' if torch.cuda.is_available() else 'cpu'",
                "Requirements.txt": "-r requirements/base.txt",
                "requirements/base.txt": "transformers>=4.38",
            },
            [
                "pip install -r Requirements.txt 'transformers<5'",
                "run --report --device cpu tools/go.py --words 'a b'",
            ],
        ),
        (
            {
                "README.rst": "pip install -e .\npython -m pack.cli --model /path/to/model",
                "pyproject.toml": "[project]\ndependencies = ['numpy']\noptional-dependencies.ui = ['gradio>4', 'flask']",
                "pack/cli.py": "import gradio\n"
                + MAIN
                + "x.to('cuda' if torch.cuda.is_available() else 'cpu')",
            },
            ["pip install -e ROOT 'gradio>4'", "run --report -m pack.cli"],
        ),
        (
            {
                "env.yaml": "dependencies:\n- python=3.8\n- cudatoolkit\n- numpy=1.26\n- pip:\n  - flash-attn",
                "train.py": MAIN + "pass",
                "use.py": "import numpy\n" + MAIN + "pass",
                "fork/setup.py": "from torch.utils.cpp_extension import CUDAExtension\nCUDAExtension()",
                "fork/mamba_ssm/__init__.py": "import selective_scan_cuda",
                "fork/csrc/scan.cu": "",
            },
            ["pip install 'numpy==1.26.*' flash-attn ./fork", "run --report use.py"],
        ),
        (
            {
                "README.md": 'cd go && python -m torch.distributed.launch --nproc 2 use.py "a; b" c.json > log',
                "go/use.py": "import lib.part",
                "go/c.json": "",
                "go/lib/part.py": "from . import other\nModel.from_pretrained('x', load_in_4bit=False)",
                "go/lib/other.py": "import scipy, rich_argparse",
                "requirements.txt": "numpy",
                "requirements-demo.txt": "rich-argparse==1.0\nscipy\nflask",
            },
            [
                "pip install -r requirements.txt rich-argparse==1.0 scipy",
                "run --report torchrun --standalone go/use.py 'a; b' go/c.json",
            ],
        ),
    ],
)
def test_the_commands_follow_the_readme(files, commands, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, files))
    result = scan(Path("."))
    assert result["ok"]
    assert result["commands"] == [f"offroad {each}".replace("ROOT", str(tmp_path)) for each in commands]


def test_the_commands_get_past_what_pip_could_not_install(tmp_path):
    source = "from torchaudio.io import StreamReader\nModel.from_pretrained('x', load_in_4bit=True)"
    write(
        tmp_path,
        {"requirements.txt": "natten==0.1\nbitsandbytes==0.41.0\ntorchaudio==2.1.0", "main.py": source},
    )
    assert {row[3] for row in seen(tmp_path) if row[2] == "not covered"} == {
        *("requirement natten==0.1", "requirement bitsandbytes==0.41.0", "torchaudio.io.StreamReader")
    }
    assert scan(tmp_path)["commands"][:2] == [
        "offroad pip install bitsandbytes==0.41.0 torchaudio==2.1.0 accelerate",
        "offroad pip install 'bitsandbytes>=0.46'",
    ]


def test_triton_is_slow_only_without_a_compiler(tmp_path):
    write(tmp_path, {"requirements.txt": "triton"})
    [row] = json.loads(run(OFFROAD, "doctor", tmp_path, "--json", env={"CXX": "no-such-compiler"}).stdout)[
        "findings"
    ]
    assert row["status"] == "slow" and "no C++ compiler" in row["detail"]
