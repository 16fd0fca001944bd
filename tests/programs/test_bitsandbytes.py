"""Only a CPU with AVX512-BF16 packs these weights. On any other, this checks bitsandbytes' plain kernel."""

from support.hosts import run_host

PROGRAM = """
import copy, itertools, sys
sys.modules["kernels"] = None  # or bitsandbytes asks the Hub for a kernel
import bitsandbytes as bnb
from offroad.patches.bitsandbytes import _packed

def dequantized(layer):
    return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)

def check(layer, x):
    got, want = layer(x), x @ dequantized(layer).T + layer.bias
    assert got.shape == want.shape and (got - want).norm() <= 0.01 * want.norm()

shapes = [(96, 256), (50, 256), (64, 96)]  # only the first can be packed
for (outputs, depth), is_nested, kind in itertools.product(shapes, (False, True), ("nf4", "fp4")):
    layer = bnb.nn.Linear4bit(depth, outputs, compress_statistics=is_nested, quant_type=kind).cuda().eval()
    weight, saved, x = dequantized(layer), copy.deepcopy(layer.state_dict()), torch.randn(3, depth).cuda()
    for each in (x, x.T.contiguous().T, x[:0]):
        check(layer, each)
    assert (_packed.get(layer.weight.quant_state) is not None) == (outputs == 96 and layer.support_avx512bf16_for_cpu)
    again = layer.state_dict()
    assert again.keys() == saved.keys() and all(again[name].equal(saved[name]) for name in saved)
    assert dequantized(layer).equal(weight)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(layer(leaf := x.clone().requires_grad_()).sum(), leaf)
    torch.testing.assert_close(gradient, weight.sum(0).expand(3, -1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    x.normal_(), graph.replay()
    torch.testing.assert_close(y, x @ weight.T + layer.bias)

    layer.weight.data[:64] = 0
    check(layer, x)
    layer.weight.quant_state.absmax.data[:8] = 1
    check(layer, x)
    layer.load_state_dict(saved, strict=False)
    check(layer, x)
"""


def test_a_4_bit_weight_keeps_its_values_after_a_product(tmp_path):
    run_host(tmp_path, ["bitsandbytes"], PROGRAM)
