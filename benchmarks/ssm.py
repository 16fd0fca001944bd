"""The scans of Mamba-130M and Mamba2-130M with an fp32 state, on the views that their layers pass."""

import torch

import offroad
from benchmarks.harness import Contender
from offroad.ops.ssm import call, reference

TITLE = "State space scan"
DIM, SIZE, RANK = 1536, 16, 48
HEADS, HEAD_DIM, SIZE_2 = 24, 64, 128
SHAPES = {"decode, batch 1": (1, 1), "decode, batch 32": (32, 1), "prefill 2,048": (1, 2048)}
OPS = "mamba_ssm.ops"


class Mamba:
    kind, kernel = "mamba", f"{OPS}.selective_scan_interface.selective_scan_fn"

    def __init__(self, name, dtype):
        self.name, self.dtype, (batch, self.tokens) = f"Mamba {name}", dtype, SHAPES[name]
        torch.manual_seed(0)
        x, dt, z = torch.randn(3, batch, DIM, self.tokens).to(dtype)
        B, C = torch.randn(batch, self.tokens, RANK + 2 * SIZE).to(dtype)[..., RANK:].mT.chunk(2, 1)
        A, D, bias = -torch.arange(1.0, SIZE + 1).repeat(DIM, 1), torch.randn(DIM), torch.randn(DIM) - 4
        self.state = torch.randn(batch, DIM, SIZE) if self.tokens == 1 else None
        if self.tokens == 1:
            x, dt, B, C, z = (tensor[..., 0] for tensor in (x, dt, B, C, z))
            self.options = {"D": D, "z": z, "dt_bias": bias, "dt_softplus": True}
        else:
            self.options = {"D": D, "z": z, "delta_bias": bias, "delta_softplus": True}
        self.inputs, self.D, self.z, self.bias = (x, dt, A, B, C), D, z, bias
        self.flops = 18 * x.numel() * SIZE  # 12 of them in an exp
        self.bytes = 4 * x.numel() * dtype.itemsize + 4 * batch * DIM * SIZE

    def expected(self):
        if self.tokens == 1:
            return _reference(*self.inputs, self.D, self.z, self.bias, self.state)
        x, dt, A, B, C = self.inputs
        x, dt, B, C, z = (tensor.mT[:, :, None] for tensor in (x, dt, B, C, self.z))
        return _reference(x, dt, A[None], B, C, self.D[None], z, self.bias[None])[:, :, 0].mT


class Mamba2:
    kind, kernel = "mamba2", f"{OPS}.triton.ssd_combined.mamba_chunk_scan_combined"

    def __init__(self, name, dtype):
        self.name, self.dtype, (batch, self.tokens) = f"Mamba-2 {name}", dtype, SHAPES[name]
        torch.manual_seed(0)
        xBC = torch.randn(batch, self.tokens, DIM + 2 * SIZE_2).to(dtype)
        x, B, C = xBC.split([DIM, SIZE_2, SIZE_2], 2)
        x, B, C = x.unflatten(2, (HEADS, HEAD_DIM)), B[:, :, None], C[:, :, None]
        dt = torch.randn(batch, self.tokens, HEADS).to(dtype)
        A, D, bias = -torch.empty(HEADS).uniform_(1, 16), torch.randn(HEADS), torch.randn(HEADS) - 4
        self.state = torch.randn(batch, HEADS, HEAD_DIM, SIZE_2) if self.tokens == 1 else None
        self.options = {"dt_softplus": True} | ({} if self.tokens == 1 else {"chunk_size": 256})
        if self.tokens == 1:
            x, B, C, A = x[:, 0], B[:, 0], C[:, 0], A[:, None, None].expand(-1, HEAD_DIM, SIZE_2)
            dt, D, bias = (each[..., None].expand(*each.shape, HEAD_DIM) for each in (dt[:, 0], D, bias))
        self.inputs = x, dt, A, B, C
        self.options |= {"D": D, "dt_bias": bias}
        self.flops = 4 * x.numel() * SIZE_2
        self.bytes = (xBC.numel() + x.numel()) * dtype.itemsize + 4 * batch * DIM * SIZE_2

    def expected(self):
        return _reference(*self.inputs, self.options["D"], None, self.options["dt_bias"], self.state)


def _reference(*fields):
    return reference.run(call.Call(*fields, softplus=True))[0]


def cases(shapes):
    dtypes = (torch.float32, torch.bfloat16)
    return (model(name, dtype) for model in (Mamba, Mamba2) for name in shapes for dtype in dtypes)


def _contender(case, scan, update):
    if case.tokens > 1:
        return Contender(lambda: scan(*case.inputs, **case.options))
    state = case.state.clone()
    return Contender(lambda: update(state, *case.inputs, **case.options))


def ours(case):
    update = offroad.resolve(f"{OPS}.triton.selective_state_update.selective_state_update")
    return _contender(case, offroad.resolve(case.kernel), update)


def transformers(case):
    from transformers import logging
    from transformers.models.mamba import modeling_mamba as first
    from transformers.models.mamba2 import modeling_mamba2 as second

    logging.set_verbosity_error()  # it warns that they are slow
    if case.kind == "mamba":
        return _contender(case, first.mamba_selective_scan, first.mamba_selective_state_update)
    return _contender(case, second.mamba2_chunk_scan, second.mamba2_selective_state_update)


CONTENDERS = {"offroad": ours, "transformers": transformers}
