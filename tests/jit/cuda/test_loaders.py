"""Extensions through torch's own loaders, under `offroad run`."""

import shutil
import sys
from pathlib import Path

import pytest
from support.processes import OFFROAD, run, write

HERE = Path(__file__).parent


def test_a_program_with_its_own_way_keeps_it(tmp_path):
    program = """
        import subprocess, warnings, torch, offroad
        from torch.utils import cpp_extension
        from torch.utils.cpp_extension import load
        import chooser

        SOURCES = ["shift.cu"]
        try:
            first = load("first", SOURCES, build_directory=".")
        except Exception:
            first = None
        assert first is None

        second = None
        def build(name):
            return load(name, SOURCES, build_directory=".")
        try:
            second = build("second")
        except Exception as error:
            warnings.warn(f"using torch: {error}")
        assert second is None

        HAS_KERNEL = False
        try:
            flagged = build("flagged")
            HAS_KERNEL = True
        except Exception as error:
            print(error)
        assert (flagged.shift() if HAS_KERNEL else "torch") == "torch"

        def third():
            try:
                subprocess.check_output([cpp_extension.CUDA_HOME + "/bin/nvcc", "-V"])
                return build("third")
            except (OSError, RuntimeError) as error:
                assert 'offroad did not build it' in str(error)
        assert third() is None and chooser.way == "torch"
        assert sum("has its own way" in each["reason"] for each in offroad.report()["patches"]) == 4
        try:
            planned = cpp_extension.CUDAExtension("fourth", SOURCES)
        except OSError:
            planned = cpp_extension.CppExtension("fourth", ["shift.cpp"])
        assert planned.sources == ["shift.cpp"]
        assert torch.cuda.device_count() == 0  # it has not asked for CUDA
        version = subprocess.check_output([cpp_extension.CUDA_HOME + "/bin/nvcc", "-V"], text=True)
        assert "release 1" in version and "compute_80" in cpp_extension._get_cuda_arch_flags()[0]
    """
    chooser = "from torch.utils.cpp_extension import CUDA_HOME\nhome = CUDA_HOME\nway = 'torch' if home is None else 'cuda'"
    write(tmp_path, {"program.py": program, "chooser.py": chooser, "shift.cu": "__global__ void shift() {}"})
    assert "building" not in run(OFFROAD, "run", "program.py", cwd=tmp_path).stderr


def test_a_setup_script_that_chooses_is_told_to_build(tmp_path):
    script = """
        import os, torch
        from torch.utils.cpp_extension import CUDA_HOME, CUDAExtension
        if CUDA_HOME is not None and (torch.cuda.is_available() or "TORCH_CUDA_ARCH_LIST" in os.environ):
            print("optional", CUDAExtension("a", ["a.cu"])._offroad_is_optional)
    """
    write(tmp_path, {"setup.py": script, "a.cu": "", "env/bin/python": "", "env/b.cu": "cublasHandle_t h;"})
    assert run(OFFROAD, "run", "setup.py", cwd=tmp_path).stdout == "optional True\n"
    write(tmp_path, {"b.cpp": "Tensor nms_cpu(Tensor x) { return x; }"})
    done = run(OFFROAD, "run", "setup.py", cwd=tmp_path)
    assert (
        not done.stdout and "b.cpp has kernels for the CPU; FORCE_CUDA=1 TORCH_CUDA_ARCH_LIST" in done.stderr
    )


def test_what_nvcc_builds_and_the_cpu_runs_is_left_alone(tmp_path):
    program = """
        import os, pytest, torch
        from torch.utils import cpp_extension

        # Only the decision is tested, so torch's own build is stubbed.
        os.environ["TORCH_CUDA_ARCH_LIST"] = "9.0"
        cpp_extension.CUDA_HOME = "."
        cpp_extension._write_ninja_file_and_build_library = lambda **given: None
        cpp_extension._import_module_from_library = lambda *given: "nvcc's"
        assert cpp_extension.load("both", ["both.cu"], build_directory=".") == "nvcc's"
        assert "compute_90" in cpp_extension._get_cuda_arch_flags()[0]
        planned = [cpp_extension.CUDAExtension(name, [f"{name}.cu"]) for name in ("both", "only")]
        assert [hasattr(each, "_offroad_is_optional") for each in planned] == [False, True]
        with pytest.warns(RuntimeWarning, match="nvcc built the extension both"):
            torch.ones(1).cuda()
    """
    files = {
        "both.cu": "void f(Tensor x) { if (x.is_cuda()) a(x); else b(x); }",
        "only.cu": "",
        "bin/nvcc": "",
    }
    run(OFFROAD, "run", "program.py", cwd=write(tmp_path, {"program.py": program, **files}))


@pytest.mark.slow
def test_refusals_wait_for_the_first_call(tmp_path):
    program = """
        import pytest, torch
        from torch.utils.cpp_extension import load

        def main():
            for name, words in {
                "blas": r"cuBLAS at .*blas.cu:3,",
                "cores": r"tensor cores .* at .*inner.cuh:2,",
                "tiles": r"CUTLASS at .*tiles.cu:1,",
                "broken": r"broken.cu:2:.*undeclared",
                "empty": "no Python module",
            }.items():
                with pytest.warns(RuntimeWarning, match=words):
                    module = load(name, [f"{name}.cu"], build_directory=".")
                with pytest.raises(NotImplementedError, match=words):
                    module.forward()
            with pytest.warns(RuntimeWarning, match="cuBLAS"):
                load("operators", ["operators.cu"], build_directory=".", is_python_module=False)
            with pytest.raises(NotImplementedError, match="cuBLAS at .*operators.cu:1,"):
                torch.ops.mine.product()
            try:
                module = load("again", ["blas.cu"], build_directory=".")
                module.forward()
            except Exception as error:  # the work is lost, so this is no way of its own
                message = str(error)
            assert message.startswith("offroad: the CUDA extension again cannot run")
            print("refused")

        try:
            main()
        except Exception as error:  # it only reports, so it is no way of its own
            print(error)
    """
    files = {
        "blas.cu": "#include <cublas_v2.h>\n// cublasSgemm\nvoid f() { cublasSgemm(); }",
        "cores.cu": '#include <mma.h>\n#if 0\ncublasHandle_t unused;\n#endif\n#include "inner.cuh"',
        "inner.cuh": "\nnvcuda::wmma::fragment<> f;",
        "tiles.cu": "#include <cutlass/cutlass.h>",
        "operators.cu": "cublasHandle_t handle; TORCH_LIBRARY(mine, m) {}",
        "broken.cu": "\nint x = undeclared;",
        "empty.cu": "__global__ void unused(float* x) { x[0] = 1; }",
    }
    write(tmp_path, {"program.py": program, **files})
    assert run(OFFROAD, "run", "program.py", cwd=tmp_path).stdout == "refused\n"


@pytest.mark.slow
def test_an_extension_with_tensors(tmp_path):
    shutil.copytree(HERE / "with_torch", tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run(OFFROAD, "run", "program.py", cwd=tmp_path)
    again = run(OFFROAD, "run", "--report", "program.py", cwd=tmp_path).stderr
    assert "building" not in again and "The CUDA kernel gate_kernel (cuda.cu:" in again
    assert all(path.read_bytes() == data for path, data in before.items())


@pytest.mark.slow
def test_pip_builds_a_folder(tmp_path):
    project = {
        "pyproject.toml": '[build-system]\nrequires = ["setuptools", "torch"]',
        "setup.py": """
            from setuptools import setup
            from torch.utils.cpp_extension import BuildExtension, CUDAExtension

            extensions = [CUDAExtension("adder._C", ["add.cu"], define_macros=[("STEP", "2")])]
            try:
                extensions.append(CUDAExtension("adder._optional", ["optional.cu"]))
            except OSError:
                pass
            setup(name="adder", packages=["adder"], ext_modules=extensions, cmdclass={"build_ext": BuildExtension})
        """,
        "adder/__init__.py": "",
        "optional.cu": "",
        "add.cu": """
            #include <torch/extension.h>
            __global__ void add(float* x) { x[threadIdx.x] += STEP; }
            PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
              m.def("add", [](torch::Tensor x) { add<<<1, x.numel()>>>(x.data_ptr<float>()); });
            }
        """,
    }
    program = """
        import torch
        from adder import _C
        try:
            from adder import _optional
        except ImportError:
            _optional = None
        _C.add(x := torch.ones(3).cuda())
        print(x.tolist(), _optional)
    """
    site = tmp_path / "site"
    run(OFFROAD, "pip", "install", "--no-index", "--target", site, write(tmp_path / "project", project))
    write(site, {"program.py": program})
    assert run(OFFROAD, "run", site / "program.py").stdout == "[3.0, 3.0, 3.0] None\n"
    assert "use `offroad run" in run(sys.executable, site / "program.py", check=False).stderr
    # A real build has this name, and Python takes it first.
    assert not list(site.rglob("*.so"))
    (site / "adder/_C.so").write_text("")
    assert "_C.so: file too short" in run(OFFROAD, "run", site / "program.py", check=False).stderr
