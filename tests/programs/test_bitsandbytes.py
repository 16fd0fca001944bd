from support.hosts import run_host

PROGRAM = """
import copy, itertools, sys
sys.modules["kernels"] = None  # or bitsandbytes asks the Hub for a kernel
import bitsandbytes as bnb
from bitsandbytes import functional

shapes = [(96, 256), (50, 256), (64, 96)]  # only the first can be packed
for (outputs, depth), is_nested, kind in itertools.product(shapes, (False, True), ("nf4", "fp4")):
    layer = bnb.nn.Linear4bit(depth, outputs, bias=False, compress_statistics=is_nested, quant_type=kind).cuda().eval()
    def dequantized(layer):
        return functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    weight, saved = dequantized(layer), copy.deepcopy(layer.state_dict())
    x = torch.randn(3, depth).cuda()
    for _ in range(2):
        assert (layer(x) - x @ weight.T).norm() < 0.01 * (x @ weight.T).norm()
        if not layer.support_avx512bf16_for_cpu:  # as the product does on a CPU that has it
            layer.weight.data, _ = functional._convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
        assert getattr(layer.weight.quant_state, "packing_format_for_cpu", False) == (outputs == 96)
        assert dequantized(layer).equal(weight) and dequantized(copy.deepcopy(layer)).equal(weight)
        assert functional.dequantize_4bit(layer.weight.data.t(), layer.weight.quant_state).equal(weight.T)
        again = layer.state_dict()
        assert again.keys() == saved.keys() and all(again[name].equal(saved[name]) for name in saved)
"""


def test_a_4_bit_weight_keeps_its_values_after_a_product(tmp_path):
    run_host(tmp_path, ["bitsandbytes"], PROGRAM)
