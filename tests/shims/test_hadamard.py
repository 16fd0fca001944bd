"""fast-hadamard-transform."""

import hashlib

import pytest
import torch
import torch.nn.functional as F
from support.oracles import close

from offroad import resolve

INTERFACE = "fast_hadamard_transform.fast_hadamard_transform_interface"
transform = resolve("fast_hadamard_transform.hadamard_transform")

# Of the signs, row by row, in the matrices of upstream's csrc/code_gen.py at e7706fa.
DIGESTS = {12: "b7f9940f91ba7d53", 20: "24bb576bf0242627", 28: "975c266beac71c04", 40: "f4f11581471d77d9"}


def sylvester(size):
    """Each sign is the parity of the bits that its row and its column share."""
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]).double()


@pytest.mark.parametrize("size", [1, 2, 23, 32, 64, 137, 256])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
def test_it_multiplies_by_sylvesters_matrix(size, dtype, most):
    x = torch.randn(size, 2, 3, generator=torch.Generator().manual_seed(0)).to(dtype).permute(1, 2, 0)
    with torch.autocast("cpu"):
        got = transform(x, scale=0.25)
    assert got.dtype == dtype and got.is_contiguous()
    close(got, x.double() @ sylvester(size) / 4, most)
    close(resolve(f"{INTERFACE}.hadamard_transform_ref")(x.double(), 0.25), x.double() @ sylvester(size) / 4)


def test_the_longest_rows():
    rows = [0, 1, 12345, 32767]
    got = transform(F.one_hot(torch.tensor(rows), 32768).float())
    assert got.tolist() == [[(-1) ** (row & column).bit_count() for column in range(32768)] for row in rows]


@pytest.mark.parametrize("base", DIGESTS)
def test_the_other_orders_are_upstreams_matrices(base):
    function = resolve(f"{INTERFACE}.hadamard_transform_{base}N")
    small = function(torch.eye(4 * base).double()).T[::4, ::4].contiguous()
    signs = "".join("+" if entry == 1 else "-" for entry in small.flatten().tolist())
    assert hashlib.sha256(signs.encode()).hexdigest()[:16] == DIGESTS[base]
    assert (small @ small.T).equal(base * torch.eye(base).double())
    for size, padded in ((base, 4), (64 * base - 5, 64)):
        x = torch.randn(3, size)
        close(function(x, 2.0), 2 * x.double() @ torch.kron(small, sylvester(padded))[:size, :size].T)


def test_gradients_after_inference_compiling_and_other_devices():
    x = torch.randn(2, 100)
    with torch.inference_mode():
        want = transform(x.double())
    assert torch.autograd.gradcheck(transform, x.double().requires_grad_(), fast_mode=True)
    close(torch.compile(transform, fullgraph=True, backend="eager")(x), want)
    assert transform(x.to("meta")).shape == x.shape and transform(x[:0]).shape == (0, 100)


@pytest.mark.parametrize("x", [torch.ones(4, dtype=torch.int32), torch.tensor(1.0), [1.0, 2.0]])
def test_refusals(x):
    with pytest.raises(ValueError, match="x must be a tensor of floats"):
        transform(x)
