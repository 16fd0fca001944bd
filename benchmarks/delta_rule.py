"""The gated delta rule with an fp32 state. Each contender gets its inputs and state as it likes them."""

import torch
from torch.nn.functional import normalize, softplus

import offroad
from benchmarks import peers
from benchmarks.harness import Contender, Unavailable
from offroad.ops.delta_rule import call, reference

TITLE = "Delta rule"
SHAPES = {  # name: batch, tokens, heads, size
    "decode, batch 1": (1, 1, 16, 128),
    "decode, batch 32": (32, 1, 16, 128),
    "prefill 2,048": (1, 2048, 16, 128),
}
OTHER_SHAPES = {
    "decode, batch 4, 32 heads of 128": (4, 1, 32, 128),
    "decode, batch 3, 8 heads of 64": (3, 1, 8, 64),
    "decode, batch 2, 4 heads of 256": (2, 1, 4, 256),
    "prefill 4 x 13, 16 heads of 128": (4, 13, 16, 128),
    "prefill 500, 6 heads of 64": (1, 500, 6, 64),
}
VLLM = "vllm.third_party.flash_linear_attention.ops"


class Case:
    def __init__(self, name, dtype):
        self.name, self.dtype = name, dtype
        self.batch, self.tokens, self.heads, self.dim = (SHAPES | OTHER_SHAPES)[name]
        torch.manual_seed(0)
        self.q, self.k, self.v = torch.randn(3, self.batch, self.tokens, self.heads, self.dim).to(dtype)
        self.a, self.b = torch.randn(2, self.batch, self.tokens, self.heads).to(dtype)
        self.A_log, self.dt_bias = torch.randn(self.heads) - 2, torch.randn(self.heads).to(dtype)
        self.g = -self.A_log.exp() * softplus(self.a.float() + self.dt_bias)
        self.beta, self.state = self.b.sigmoid(), torch.randn(self.batch, self.heads, self.dim, self.dim)
        self.flops = 6 * self.q.numel() * self.dim
        self.bytes = 4 * self.q.numel() * dtype.itemsize + 4 * self.state.numel()

    def expected(self):
        return reference.run(
            call.Call(self.q, self.k, self.v, self.g, self.beta, state=self.state, l2norm=True)
        )[0]


def cases(shapes):
    return (Case(name, dtype) for name in shapes for dtype in (torch.float32, torch.bfloat16))


def _as_fla(function, case):
    options = {"initial_state": case.state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return Contender(lambda: function(case.q, case.k, case.v, g=case.g, beta=case.beta, **options)[0])


def ours(case):
    if case.tokens > 1:
        return _as_fla(offroad.resolve("fla.ops.gated_delta_rule.chunk_gated_delta_rule"), case)
    decode = offroad.resolve(f"{VLLM}.fused_recurrent_gated_delta_rule_packed_decode")
    qkv, pool = (
        torch.cat([case.q, case.k, case.v], 2).flatten(1),
        torch.cat([case.state[:1], case.state]).mT.contiguous(),
    )
    slots, out = torch.arange(1, case.batch + 1, dtype=torch.int32), torch.empty_like(case.v)
    arguments = (
        qkv,
        case.a[:, 0],
        case.b[:, 0],
        case.A_log,
        case.dt_bias,
        case.dim**-0.5,
        pool,
        out,
        slots,
        True,
    )
    return Contender(lambda: decode(*arguments), lambda results: results[0])


def transformers(case):
    return _as_fla(
        peers.qwen_function(f"torch_{'chunk' if case.tokens > 1 else 'recurrent'}_gated_delta_rule"), case
    )


def onnxruntime(case):
    """Its q and k are normalised, and its gates computed, before the clock starts."""
    q, k = (normalize(x, dim=-1).flatten(2) for x in (case.q, case.k))
    state = case.state.clone()
    inputs, outputs = [q, k, case.v.flatten(2), state, case.g, case.beta], [torch.empty_like(q), state]
    return Contender(
        peers.onnx_node("LinearAttention", inputs, outputs, q_num_heads=case.heads, kv_num_heads=case.heads)
    )


def vllm_cpu(case):
    ops = peers.vllm_ops()
    if case.dtype != torch.bfloat16 or not hasattr(ops, "fused_sigmoid_gating_delta_rule_update_cpu"):
        raise Unavailable("bf16 on AVX-512 only")
    state, slots = case.state.clone(), torch.arange(case.batch, dtype=torch.int32)
    edges = torch.arange(case.batch + 1, dtype=torch.int32) * case.tokens
    if case.tokens > 1:
        packed = (x.flatten(0, 1)[None] for x in (case.q, case.k, case.v, case.g, case.beta))
        arguments = (*packed, state, True, edges, False, True, slots, 1e-6)
        return Contender(lambda: ops.chunk_gated_delta_rule_cpu(*arguments)[0])
    q, k, v = (x.transpose(0, 1) for x in (case.q, case.k, case.v))
    arguments = (case.A_log, case.dt_bias, q, k, v, case.a[:, 0], case.b[:, 0], state, slots, edges, True)
    return Contender(lambda: ops.fused_sigmoid_gating_delta_rule_update_cpu(*arguments))


CONTENDERS = {"offroad": ours, "transformers": transformers, "onnxruntime": onnxruntime, "vllm-cpu": vllm_cpu}
