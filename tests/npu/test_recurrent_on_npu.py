"""fla's and Mamba's functions on packed sequences, on the emulated device."""

import pytest
import torch
from support import npu
from support.oracles import close, randomise
from torch.utils._pytree import tree_leaves

from offroad import resolve

Q, K, V = torch.linspace(0, 99, 528).cos().add(1.5).view(3, 1, 11, 2, 8)
EDGES, STATES, ANGLES = torch.tensor([0, 4, 4, 11]), torch.ones(3, 2, 8, 8), Q[0, :, 0, :3]
CALLS = {
    "ops.gla.fused_recurrent_gla": (Q, K, V, -K, None, None, STATES, True, True, False, EDGES),
    "ops.linear_attn.chunk_linear_attn": (Q, K, V, None, STATES, True, True, EDGES),
    "ops.retention.chunk_retention": (Q, K, V, None, STATES, True, EDGES),
    "ops.utils.chunk_local_cumsum": (Q, 4, True, None, EDGES),
    "modules.token_shift.token_shift": (Q.flatten(2), EDGES, torch.ones(3, 16), True),
    "modules.causal_conv1d.causal_conv1d_update_states": (Q.flatten(2), 5, None, EDGES),
    "modules.rotary.rotary_embedding": (Q, ANGLES.cos(), ANGLES.sin(), False, False, -2, EDGES),
}


def compare(function, *arguments):
    wanted = tree_leaves(function(*arguments))
    placed = [each.to("npu") if isinstance(each, torch.Tensor) else each for each in arguments]
    function = function.to("npu") if isinstance(function, torch.nn.Module) else function
    for got, want in zip(tree_leaves(npu.without_sync(function)(*placed)), wanted, strict=True):
        close(got.cpu(), want)


@pytest.mark.parametrize("name", CALLS)
def test_it_needs_no_host_sync(name):
    compare(resolve(f"fla.{name}"), *CALLS[name])


@torch.no_grad()
def test_layers():
    compare(resolve("fla.modules.feature_map.TaylorFeatureMap")(8), Q)
    layer = resolve("mamba_ssm.Mamba3")(16, d_state=8, headdim=8, is_mimo=True)
    compare(randomise(layer), Q.flatten(2), None, EDGES)
