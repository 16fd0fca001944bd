"""A few rows times a large weight. Each contender turns over enough copies of it to defeat the caches."""

import copy
import weakref
from itertools import cycle

import torch
from torch.nn import functional

from benchmarks import ggml, peers
from benchmarks.harness import Contender, Unavailable
from offroad.ops.linear import linear, quantize

TITLE = "Linear"
GROUP, WORKING_SET = 32, 400 << 20
SHAPES = {  # name: bits, rows, outputs, depth
    f"{kind} weights, batch {rows}": (bits, rows, 9728, 2560)
    for kind, bits in (("bf16", 16), ("int8", 8), ("int4", 4))
    for rows in (1, 8)
}
OTHER_SHAPES = {
    f"{kind} weights, batch {rows}, {depth:,} to {outputs:,}": (bits, rows, outputs, depth)
    for kind, bits in (("bf16", 16), ("int8", 8), ("int4", 4))
    for rows, outputs, depth in ((1, 6144, 768), (3, 2048, 8192), (32, 4096, 4096))
}


class Case:
    dtype = torch.bfloat16

    def __init__(self, name):
        self.name, (self.bits, rows, self.outputs, self.depth) = name, (SHAPES | OTHER_SHAPES)[name]
        torch.manual_seed(0)
        self.x = torch.randn(rows, self.depth).bfloat16()
        # Weights that every format holds exactly, so that all contenders compute the same product.
        self.codes = torch.randint(-7, 8, (self.outputs, self.depth), dtype=torch.int8)
        self.codes[:, ::GROUP] = -8
        self.scale = 2**-9
        self.weight = self.codes.bfloat16() * self.scale
        self.streamed = self.outputs * self.depth * self.bits // 8
        self.bytes, self.working_set = self.streamed, WORKING_SET
        self.flops = 0  # integer and bf16 products can beat the fp32 peak, so only memory sets a floor

    def expected(self):
        return self.x.double() @ self.weight.double().T

    def in_turn(self, make):
        """A contender from `make`, which gives a function with its own copy of the weights."""
        runs = cycle([make() for _ in range(WORKING_SET // self.streamed)])
        return Contender(lambda: next(runs)())


def cases(shapes):
    return map(Case, shapes)


def ours(case):
    stored = case.weight if case.bits == 16 else quantize(case.weight, case.bits)

    def make():
        weight = copy.deepcopy(stored)
        return lambda: linear(case.x, weight)

    return case.in_turn(make)


def stock_torch(case):
    if case.bits == 4:
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(case.codes.int() + 8, 1)
        scales = torch.tensor([case.scale, 0]).bfloat16().repeat(case.depth // GROUP, case.outputs, 1)
        function, stored = torch.ops.aten._weight_int4pack_mm_for_cpu, (packed, GROUP, scales)
    elif case.bits == 8:
        function, stored = (
            torch._weight_int8pack_mm,
            (case.codes, torch.full([case.outputs], case.scale).bfloat16()),
        )
    else:
        function, stored = functional.linear, (case.weight,)

    def make():
        arguments = copy.deepcopy(stored)
        return lambda: function(case.x, *arguments)

    return case.in_turn(make)


def onnxruntime(case):
    """It rounds x to int8, which is its fastest setting. One session holds all the copies, to share its threads."""
    if case.bits == 16:
        raise Unavailable("no bf16 kernel")
    codes = (case.codes.int() + (1 << (case.bits - 1))).byte()
    codes = codes if case.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    group = GROUP if case.bits == 4 else 256
    stored = [
        codes.view(case.outputs, case.depth // group, -1),
        torch.full([case.outputs * case.depth // group], case.scale),
    ]
    options = {
        "K": case.depth,
        "N": case.outputs,
        "bits": case.bits,
        "block_size": group,
        "accuracy_level": 4,
    }
    copies = WORKING_SET // case.streamed
    run = peers.onnx_products("MatMulNBits", case.x.float(), stored, copies, **options)
    return Contender(run, calls=copies)


def vllm_cpu(case):
    ops, rows = peers.vllm_ops(), len(case.x)
    if case.bits == 4:
        raise Unavailable("no int4 kernel of this form")
    out = torch.empty(rows, case.outputs, dtype=torch.bfloat16)
    x8, x_scales = torch.empty_like(case.x, dtype=torch.int8), torch.empty(rows, 1)
    scales = torch.full([case.outputs, 1], case.scale)

    def held(address):
        handle = torch.tensor(address)
        weakref.finalize(handle, ops.release_dnnl_matmul_handler, address)
        return handle

    def make_bf16():
        handle = held(ops.create_onednn_mm_handler(case.weight.T, 32))
        return lambda: ops.onednn_mm(out, case.x, None, handle) or out

    def make_int8():
        handle = held(ops.create_onednn_scaled_mm_handler(case.codes.T, scales, out.dtype, True, False, 32))

        def run(_keep_alive=scales):
            ops.dynamic_scaled_int8_quant(x8, case.x, x_scales, None)
            ops.onednn_scaled_mm(out, x8, x_scales, None, None, None, handle)
            return out

        return run

    try:
        return case.in_turn(make_bf16 if case.bits == 16 else make_int8)
    except (AttributeError, RuntimeError) as error:
        raise Unavailable("no such kernel on this CPU") from error


def ggml_product(case):
    """It rounds x to the weights' kind: to bf16, or to int8 with a scale for each 32."""
    copies = WORKING_SET // case.streamed
    return Contender(ggml.products(case.x.float(), case.weight, case.bits, copies), calls=copies)


CONTENDERS = {
    "offroad": ours,
    "torch": stock_torch,
    "onnxruntime": onnxruntime,
    "vllm-cpu": vllm_cpu,
    "ggml": ggml_product,
}
