"""The stand-ins that are written in torch, on the emulated device."""

import pytest
import torch
from support import npu
from support.oracles import close

from offroad import resolve

X, WEIGHT, ROWS = (
    torch.linspace(-1, 2, 64).view(4, 16).cos(),
    torch.linspace(1, 2, 16),
    torch.tensor([2, 0, 1, 3]),
)
CALLS = {
    "fast_hadamard_transform_cuda.fast_hadamard_transform_12N": (X, 0.5),
    "fused_layer_norm_cuda.forward_affine": (X, (16,), WEIGHT, WEIGHT, 1e-5),
    "fused_dense_lib.linear_act_forward": (X, X, None, True, True, 0),
    "xentropy_cuda_lib.forward": (X, ROWS, 0.1),
    "dropout_layer_norm.dropout_add_ln_fwd": (
        X,
        X,
        WEIGHT,
        None,
        None,
        WEIGHT,
        ROWS,
        ROWS,
        0.0,
        1e-5,
        2.0,
        3,
        None,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_needs_no_host_sync(name):
    function, arguments = resolve(name), CALLS[name]
    placed = [each.to("npu") if isinstance(each, torch.Tensor) else each for each in arguments]
    for got, want in zip(npu.without_sync(function)(*placed), function(*arguments), strict=True):
        if want is not None:
            close(got.cpu(), want)
