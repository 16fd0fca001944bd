"""The headers that stand in for CUDA's and for torch's CUDA half."""

from pathlib import Path

from offroad.jit.cuda.features import THRUSTS_TUPLES

INCLUDE = Path(__file__).with_name("include")

_CUDA = """cuda cuda_runtime cuda_runtime_api cuda_fp16 cuda_bf16 cuda_fp8 cuda_profiler_api device_functions
    device_launch_parameters device_atomic_functions vector_types vector_functions math_constants math_functions
    driver_types builtin_types host_defines sm_20_atomic_functions cublas cublas_v2 cublasLt cusparse curand mma"""
_TORCHS_CUDA = """ATen/cuda/CUDAContext.h ATen/cuda/CUDAContextLight.h ATen/cuda/Exceptions.h ATen/cuda/CUDAUtils.h
    ATen/cuda/Atomic.cuh ATen/cuda/CUDABlas.h c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h c10/cuda/CUDAException.h
    c10/cuda/CUDAFunctions.h c10/cuda/CUDAMacros.h c10/cuda/CUDACachingAllocator.h ATen/cuda/CUDAEvent.h
    THC/THC.h THC/THCAtomics.cuh"""
_CUB = """cub config util_arch util_debug util_namespace util_ptx util_type thread/thread_operators
    warp/warp_reduce warp/warp_scan block/block_load block/block_store block/block_reduce block/block_scan
    block/block_exchange block/block_raking_layout device/device_scan device/device_reduce
    device/device_radix_sort device/device_select"""
# These take most of a build's time, and few extensions use more of them than the shared header has.
_WHOLE_TORCH = "extension all torch python script serialize/tensor"

_STAND_INS = {
    **dict.fromkeys([*(f"{name}.h" for name in _CUDA.split()), *_TORCHS_CUDA.split()], ""),
    **{f"cub/{name}.cuh": "#include <offroad/cub.h>" for name in _CUB.split()},
    **dict.fromkeys(
        ("cooperative_groups.h", "cooperative_groups/reduce.h", "cooperative_groups/scan.h"),
        "#include <offroad/groups.h>",
    ),
    **{
        f"torch/{name}.h": f"#ifdef OFFROAD_WHOLE_TORCH\n#include_next <torch/{name}.h>\n#endif"
        for name in _WHOLE_TORCH.split()
    },
    "curand_kernel.h": "#pragma once\n#pragma GCC system_header\nstruct curandState {};\n"
    "using curandState_t = curandState;\nusing curandStatePhilox4_32_10_t = curandState;\n"
    "inline void curand_init(uint64_t, uint64_t, uint64_t, curandState*) {}",
    "torch/csrc/stable/accelerator.h": "#include <offroad/stable.h>",
    **dict.fromkeys(
        ("thrust/pair.h", "thrust/tuple.h"),
        "#pragma GCC system_header\n"
        f"namespace thrust {{ using {', '.join(f'std::{name}' for name in THRUSTS_TUPLES)}; }}",
    ),
    **{
        f"thrust/{name}.h": ""
        for name in ("device_vector", "host_vector", "device_ptr", "execution_policy", "sort")
    },
    "cuda/std/type_traits": "#include <type_traits>\nnamespace cuda::std { using namespace ::std; }",
    "cuda/std/limits": "#include <cuda/std/type_traits>",
    "ATen/cuda/CUDAApplyUtils.cuh": "#include <ATen/cuda/detail/IndexUtils.cuh>",
    "THC/THCDeviceUtils.cuh": "#include <ATen/cuda/DeviceUtils.cuh>",
}


def write(folder: Path) -> None:
    for name, text in _STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
