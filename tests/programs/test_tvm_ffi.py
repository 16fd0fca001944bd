"""CUDA kernels that a program builds with tvm-ffi, as small engines on FlashInfer do."""

from support.hosts import run_host

KERNEL = r"""
template <class T>
__global__ void gather(T* out, const T* rows, const int* picks, int stride, T factor) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = factor * rows[picks[blockIdx.x] * stride + threadIdx.x];
}

void run(tvm::ffi::TensorView out, tvm::ffi::TensorView rows, tvm::ffi::TensorView picks, double factor) {
  if (out.device().device_type != kDLCUDA) TVM_FFI_THROW(ValueError) << "not on CUDA";
  cudaLaunchConfig_t config = {dim3(out.size(0)), dim3(out.size(1))};
  config.stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, 0));
  cudaLaunchKernelEx(&config, gather<float>, (float*)out.data_ptr(), (float*)rows.data_ptr(), (int*)picks.data_ptr(),
                     rows.stride(0), factor);
}
"""


def test_a_kernel_runs_eagerly_and_in_a_graph(tmp_path):
    source = f"""
    import os, pytest
    os.environ["TVM_FFI_CACHE_DIR"] = {str(tmp_path)!r}
    from tvm_ffi.cpp import load_inline

    module = load_inline("gather", cuda_sources={KERNEL!r}, functions="run")
    table, out = torch.randn(6, 12, device="cuda"), torch.zeros(2, 8, device="cuda")
    picks = torch.tensor([5, 1], dtype=torch.int32, device="cuda")
    module.run(out, table[:, 4:], picks, 2.0)
    assert torch.equal(out, 2 * table[[5, 1], 4:])

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gathered = torch.empty_like(out)
        module["run"](gathered, table + 1, picks, 4.0)
        result = gathered - 1
    for _ in range(3):
        table.normal_(), picks.random_(6)
        graph.replay()
        assert torch.equal(result, 4 * (table[picks, :8] + 1) - 1)

    before = out.clone()
    with pytest.raises(RuntimeError, match="the CUDA kernel .* failed"):  # an earlier call had those rows
        module.run(out, table[:1, 4:], picks.fill_(3), 1.0)
    assert torch.equal(out, before)
    with pytest.raises(NotImplementedError, match="embeds code"):
        load_inline("other", cuda_sources="int x;", embed_cubin={{"code": b""}})
    """
    run_host(tmp_path, ["flashinfer"], source)
