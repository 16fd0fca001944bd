"""Causal conv1d with bias, SiLU and a carried state, on tokens that come a row at a time."""

from itertools import accumulate

import torch
from torch.nn.functional import conv1d, silu

import offroad
from benchmarks import peers
from benchmarks.harness import Contender, Unavailable

TITLE = "Conv"
WIDTH = 4
SHAPES = {  # name: lengths, channels
    "update, batch 1": ([1], 6144),
    "update, batch 32": ([1] * 32, 6144),
    "prefill": ([1024, 512, 256, 128, 64, 32, 19, 13], 6144),
}
OTHER_SHAPES = {
    "update, batch 5, 1,568 channels": ([1] * 5, 1568),
    "prefill 100, 10,240 channels": ([100], 10240),
}
VLLM = "vllm.model_executor.layers.mamba.ops.causal_conv1d"


class Case:
    def __init__(self, name, dtype):
        self.name, self.dtype, (self.lengths, self.dim) = name, dtype, (SHAPES | OTHER_SHAPES)[name]
        self.batch, self.is_update = len(self.lengths), max(self.lengths) == 1
        torch.manual_seed(0)
        self.x, self.weight, self.bias, self.state = (
            torch.randn(shape).to(dtype)
            for shape in (
                (sum(self.lengths), self.dim),
                (self.dim, WIDTH),
                (self.dim,),
                (self.batch, self.dim, WIDTH - 1),
            )
        )
        self.flops = 2 * WIDTH * self.x.numel()
        self.bytes = (2 * self.x.numel() + self.state.numel() + self.weight.numel()) * dtype.itemsize

    def sequences(self):
        """Each as (1, dim, tokens)."""
        return [x.T[None] for x in self.x.split(self.lengths)]

    def pool(self):
        """vLLM's layout, with its null block first."""
        return torch.cat([self.state[:1], self.state]).mT.contiguous().mT

    def expected(self):
        joined = (
            torch.cat([state, x[0]], 1).double()
            for state, x in zip(self.state, self.sequences(), strict=True)
        )
        return torch.cat(
            [
                silu(conv1d(z, self.weight.double()[:, None], self.bias.double(), groups=self.dim)).T
                for z in joined
            ]
        )


def cases(shapes):
    return (Case(name, dtype) for name in shapes for dtype in (torch.float32, torch.bfloat16))


def _by_token(outs):
    return torch.cat([out.mT.flatten(0, 1) for out in outs])


def ours(case):
    x, weight, bias, pool = case.x, case.weight, case.bias, case.pool()
    slots = torch.arange(1, case.batch + 1, dtype=torch.int32)
    if case.is_update:
        update, out = offroad.resolve(f"{VLLM}.causal_conv1d_update"), torch.empty_like(x)
        return Contender(lambda: update(x, pool, weight, bias, "silu", slots, out=out))
    prefill, edges = offroad.resolve(f"{VLLM}.causal_conv1d_fn"), torch.tensor([0, *accumulate(case.lengths)])
    return Contender(lambda: prefill(x.T, weight, bias, pool, edges, slots, slots > 0), torch.t)


def transformers(case):
    update, state = peers.qwen_function("causal_conv1d_update"), case.state.clone()
    steps = (
        [(case.x[..., None], state)]
        if case.is_update
        else list(zip(case.sequences(), state.split(1), strict=True))
    )
    return Contender(
        lambda: [update(x, held, case.weight, case.bias, "silu") for x, held in steps], _by_token
    )


def onnxruntime(case):
    state, weight = case.state.clone(), case.weight[:, None]
    steps = (
        [(case.x[..., None], state)] if case.is_update else zip(case.sequences(), state.split(1), strict=True)
    )
    nodes = [
        peers.onnx_node(
            "CausalConvWithState",
            [x.contiguous(), weight, case.bias, held],
            [x.new_empty(x.shape), held],
            activation="silu",
        )
        for x, held in steps
    ]
    return Contender(lambda: [node() for node in nodes], _by_token)


def vllm_cpu(case):
    if not case.is_update:
        raise Unavailable("its vector kernel only decodes")
    update, x, pool = peers.vllm_ops().causal_conv1d_update_cpu_vec, case.x, case.state.clone()
    slots = torch.arange(case.batch, dtype=torch.int32)
    return Contender(lambda: update(x, pool, case.weight, case.bias, "silu", slots, None, -1))


def vllm_cpu_bf16(case):
    """Its kernels for CPUs with bf16 instructions."""
    if case.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():
        raise Unavailable("bf16 with AVX-512 bf16 instructions only")
    ops, pool, slots = peers.vllm_ops(), case.pool(), torch.arange(1, case.batch + 1, dtype=torch.int32)
    x, weight, bias = case.x, ops.causal_conv1d_weight_pack(case.weight), case.bias
    if case.is_update:
        return Contender(
            lambda: ops.causal_conv1d_update_cpu(x, pool, weight, bias, True, None, slots, -1, True)
        )
    edges = torch.tensor([0, *accumulate(case.lengths)], dtype=torch.int32)
    return Contender(
        lambda: ops.causal_conv1d_fwd_cpu(x.T, weight, bias, pool, edges, slots, slots > 0, True, -1, True),
        torch.t,
    )


CONTENDERS = {
    "offroad": ours,
    "transformers": transformers,
    "onnxruntime": onnxruntime,
    "vllm-cpu": vllm_cpu,
    "vllm-cpu, bf16": vllm_cpu_bf16,
}
