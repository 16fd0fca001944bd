"""What is decided from the source alone, with no compiler."""

import pytest
from support.processes import write

from offroad.doctor.project import scan
from offroad.jit.cuda import cpu_kernels, features
from offroad.jit.cuda.features import Refusal
from offroad.jit.cuda.joining import joined
from offroad.jit.cuda.readings import merged
from offroad.jit.cuda.rewrite import rewrite
from offroad.jit.cuda.tokens import Source


def rewritten(text):
    return "".join(rewrite(Source(text)).split()).replace("::offroad::pointed", "P")


def test_each_tensor_whose_address_is_taken_is_noted():
    for before, after in {
        "f(a < b, (float*)(x).data_ptr());": "f(a<b,(float*)P((x)).data_ptr());",
        "return all[i].to(t).template data_ptr<T>();": "returnP(all[i].to(t)).templatedata_ptr<T>();",
        "if (c) std::get<0>(p)->data<T>();": "if(c)P(std::get<0>(p))->data<T>();",
        "n = vector.data() + s.data_ptr;": "n=vector.data()+s.data_ptr;",
    }.items():
        assert rewritten(before) == after


def test_the_cpu_is_both_the_device_and_the_host():
    assert rewritten("x.type().is_cuda(); at::kCUDA; DispatchKey::AutogradCUDA; Mode::CUDA;") == (
        "x.device().is_cpu();at::kCPU;DispatchKey::AutogradCPU;Mode::CUDA;"
    )
    assert rewritten("x.cpu(); y.to(at::kCPU);") == "x.cpu().clone();y.to(at::kCPU).clone();"
    assert rewritten("if (!(!x.is_cuda())) fail();") == "if(!(!x.is_cuda()))fail();"


def test_other_spellings_of_the_device():
    assert rewritten('Device d("cuda:0"); torch::cuda::synchronize(); puts("cuda");') == (
        'Deviced("cpu");at::cuda::synchronize();puts("cuda");'
    )


def test_a_move_copies_the_hosts_memory():
    assert "clone" not in rewritten("from_blob(p, n, x.options()).to(x.device());")
    assert rewritten("return torch::from_blob(p, n).cuda();") == "returntorch::from_blob(p,n).clone().cpu();"
    assert rewritten("{ auto h = from_blob(p, n); h.to(kInt); return h.to(x.device()); }") == (
        "{autoh=from_blob(p,n);h.to(kInt);returnh.clone().to(x.device());}"
    )


def test_a_move_copies_what_was_made_without_a_device():
    for arguments, is_copied in {
        "{n}": True,
        "{n}, torch::kLong": True,
        "n, torch::TensorOptions().device(torch::kCPU)": True,
        "{n}, x.options()": False,
        "{n}, o": False,
        "{n}, torch::device(torch::kCUDA)": False,
    }.items():
        text = rewritten(f"{{ auto h = torch::zeros({arguments}); f(h.to(x.device())); }}")
        assert ("h.clone().to" in text) == is_copied, arguments


def test_a_name_with_two_meanings_is_refused_only_if_the_host_uses_it():
    def merge(text):
        return merged(text.replace("ARCH", "800"), text.replace("ARCH", "0"), "\0")

    constants = "constexpr int tile = ARCH; constexpr int twice = 2 * tile;"
    assert "800" in merge(constants + "__global__ void k() { f(twice); } void launch() { k(); }")
    assert "800" in merge("void launch() { each([] __device__(int) { f(ARCH); }); }")
    for text in (
        constants + "void launch() { f(twice); }",
        "constexpr int tile() { return ARCH; } void launch() { f(tile()); }",
        "void launch() { each(ARCH, [] __device__(int) {}); }",
    ):
        with pytest.raises(Refusal, match=r"__CUDA_ARCH__ gives .* two meanings at <source>:1"):
            merge(text)


def test_a_kernel_for_the_cpu_is_told_from_a_refusal_of_the_cpu():
    for text, expected in {
        "if (x.is_cuda()) rope_cuda(x); else rope(x);": True,
        "if (x.device().is_cuda()) {\n#ifdef WITH_CUDA\nreturn a(x);\n#endif\n} return b(x);": True,
        "if (!x.is_cuda()) return b(x);": True,
        "TORCH_LIBRARY_IMPL(mine, CPU, m) {}": True,
        "Tensor nms_cpu(Tensor x) { return x; }": True,
        'Tensor nms_cpu(Tensor x) { AT_ERROR("no"); }': False,
        '{ if (x.is_cuda()) return a(x); AT_ERROR("no"); }': False,
        'if (x.is_cuda()) { a(x); } else { AT_ASSERT(false, "no"); }': False,
        "if (!x.is_cuda()) x = x.cuda(); TORCH_CHECK(x.is_cuda()); // a_cpu() { b(); }": False,
    }.items():
        assert cpu_kernels.are_in(text.encode()) == expected, text


def unit(name, text, header=""):
    return f'# 1 "{name}"\n# 1 "common.h" 1\n{header}\n# 2 "{name}" 2\n{text}\n'


def test_files_are_joined_only_where_each_keeps_its_meaning():
    header, first = "struct S {};", "float half_of(float x) { return x / 2; }"

    def join(text, its_header=header):
        return joined([unit("a.cu", first, header), unit("b.cu", text, its_header)], "\0")

    assert join("float half_of(float); float y = half_of(1);").count(header) == 1
    assert join("static int half_of(int x) { return x / 2; } int y = half_of(3.f);") is None
    assert join("", "struct S { int more; };") is None


def test_each_feature_is_refused_by_its_own_name():
    for text, name in {
        "cublasLtMatmul();": "cuBLAS",
        "cudnnHandle_t h;": "cuDNN",
        "cufftExecC2C();": "cuFFT",
        "curand(&state);": "cuRAND",
        "cusolverDnCreate();": "cuSPARSE or cuSOLVER",
        "ncclAllReduce();": "NCCL",
        "thrust::sort(a, b);": "Thrust",
        "tex2D(t, x, y);": "textures",
        "__nv_fp8_e4m3 x;": "fp8 types",
        "cudaLaunchCooperativeKernel();": "a cooperative launch",
    }.items():
        assert features.scan(text) == [(1, name)]
    assert not features.scan("thrust::tuple<int> t; curandState s; curand_init(0, 0, 0, &s);")


def test_doctor_names_what_an_extension_lacks(tmp_path):
    project = {
        "plain/a.cu": '#include <cublas_v2.h>\n// wmma::load\n__global__ void k() { asm volatile("" ::: "memory"); }',
        "fast/b.cu": '#include "b.cuh"',
        "fast/b.cuh": '\n#define LOAD asm volatile("ld.global;");',
        "fast/bind.cpp": "\n\nvoid f() { cublasSgemm(); }",
        "inline.py": 'SOURCE = """\n__global__ void k() { nvcuda::wmma::fill(); }"""',
    }
    rows = scan(write(tmp_path, project))["findings"]
    assert {(row["file"], row["line"], row["status"], row["what"]) for row in rows} == {
        ("plain/a.cu", 1, "slow", "CUDA source"),
        ("fast/b.cuh", 2, "not covered", "CUDA source with inline PTX"),
        ("fast/bind.cpp", 3, "not covered", "CUDA source with cuBLAS"),
        ("inline.py", 2, "not covered", "CUDA source with tensor cores (wmma)"),
    }
