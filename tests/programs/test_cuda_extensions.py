"""Real CUDA extensions, built by their own loaders."""

from support.hosts import run_host


def test_bigvgans_activation(tmp_path):
    source = """
        import sys, types
        from importlib.util import find_spec
        package = types.ModuleType("bigvgan")  # its own __init__ needs librosa
        package.__path__ = find_spec("bigvgan").submodule_search_locations
        sys.modules["bigvgan"] = package
        from bigvgan.activations import SnakeBeta
        from bigvgan.alias_free_activation.cuda.activation1d import Activation1d

        snake = SnakeBeta(3, alpha_logscale=True)
        snake.alpha.normal_(std=0.3), snake.beta.normal_(std=0.3)
        x = torch.randn(2, 3, 5000, device="cuda")
        fused, plain = (Activation1d(snake, fused=fused).cuda()(x) for fused in (True, False))
        # The kernel pads its ends otherwise than the torch layer does.
        torch.testing.assert_close(fused[..., 6:-6], plain[..., 6:-6], atol=1e-5, rtol=1e-5)
    """
    run_host(tmp_path, ["cuda_extensions"], source)


def test_rwkvs_recurrences(tmp_path):
    source = """
        import os
        os.environ.update(RWKV_CUDA_ON="1", RWKV_V7_ON="1")
        from rwkv import model

        assert model.DISABLE_CUBLAS_GEMM  # it caught the first build's failure, and built again without cuBLAS
        x, w = torch.randn(3, 64), torch.randint(0, 256, (64, 48), dtype=torch.uint8)
        mx, rx, my, ry = torch.randn(48), torch.rand(48) / 16, torch.randn(64, 1), torch.rand(64, 1) / 16
        expected = model.torch_mm8_seq(x, w, mx, rx, my, ry)
        torch.testing.assert_close(model.cuda_mm8_seq(3, 64, 48, x, w, mx, rx, my, ry), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(model.cuda_mm8_one(64, 48, x[0], w, mx, rx, my, ry), expected[0], atol=1e-4, rtol=1e-4)

        model.DTYPE, model.DEVICE = torch.float32, "cuda"
        inputs, state = torch.randn(6, 9, 128, device="cuda") / 4, torch.randn(2, 64, 64, device="cuda")
        exact, outputs = state.double(), []
        for r, w, k, v, a, b in inputs.double().view(6, 9, 2, 1, 64).unbind(1):
            exact = exact * (-w.exp()).exp() + v.mT @ k + exact @ a.mT @ b
            outputs.append((exact @ r.mT).flatten())
        torch.testing.assert_close(model.RWKV7_OP(state, *inputs), torch.stack(outputs).float(), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(state, exact.float(), atol=1e-4, rtol=1e-4)
    """
    run_host(tmp_path, ["cuda_extensions"], source)
