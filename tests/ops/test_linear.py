import pytest
import torch
from torch.testing import assert_close

from offroad.ops import _extension
from offroad.ops.linear import _grouped, linear, quantize, rounding


def rounded(weight, bits):
    if bits == "grouped":
        return rounding.rounded(weight, 8)
    return quantize(weight, bits) if bits else weight


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), ("grouped", 0.005), (4, 0.1)])
def test_quantised_weights_are_close_and_small(bits, error, backend):
    weight = torch.randn(300, 1000) * torch.rand(300, 1)
    weight[7] = 0
    small = rounded(weight, bits)
    got = linear(torch.eye(1000), small).T
    assert (got - weight).norm() / weight.norm() < error and not got[7].any()
    assert small.nbytes < weight.numel() * (4.7 if bits == 4 else 8.7) / 8


@pytest.mark.parametrize("bits", [0, 8, "grouped", 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_has_the_same_bits_in_any_batch(bits, dtype, isa):
    x, weight = torch.randn(19, 2600).to(dtype), rounded(torch.randn(333, 2600).bfloat16(), bits)
    whole = linear(x, weight, dtype=torch.float32, steady=True)
    for size in (1, 2, 5, 16):
        assert torch.equal(
            torch.cat([linear(part, weight, dtype=torch.float32, steady=True) for part in x.split(size)]),
            whole,
        )


@pytest.mark.parametrize("bits", [8, "grouped", 4])
@pytest.mark.parametrize("rows", [4, 40])
def test_extreme_activations(rows, bits, backend):
    """The largest sums must not overflow, an outlier must not swamp the rest, and NaN must show."""
    x, weight = torch.ones(rows, 4096).bfloat16(), rounded(-torch.ones(2, 4096), bits)
    x[1, 5], x[2, 9], x[3] = 1024, torch.nan, 0
    want = -x.float().sum(1, keepdim=True).expand(rows, 2)
    assert_close(linear(x, weight, dtype=torch.float32), want, rtol=1e-3, atol=0, equal_nan=True)


def test_a_large_quantised_weight(isa):
    x, weight = torch.randn(2048), torch.randn(2100, 2048)
    got, want = linear(x, quantize(weight, 8)), weight @ x
    assert (got - want).norm() / want.norm() < 0.01


def test_leading_axes_and_bad_input(backend):
    x, weight = torch.randn(2, 3, 40), torch.randn(5, 40)
    assert_close((linear(x, weight), linear(x[0, 0], weight)), (x @ weight.T, weight @ x[0, 0]))
    for bad in (weight[:, :39], quantize(weight[:, :39], 4), torch.randn(5, 80)[:, ::2]):
        with pytest.raises(ValueError, match="weight"):
            linear(x, bad)


@pytest.mark.parametrize("pairs", [True, False], ids=["bf16 products", "widened"])
@pytest.mark.parametrize("sizes", [(3, 50, 1100), (33, 401, 70), (300, 200, 600), (600, 13, 4200)], ids=str)
def test_every_edge_of_the_blocks(sizes, pairs, isa):
    rows, outputs, depth = sizes
    x, weight, bias = (
        torch.randn(rows, depth).bfloat16(),
        torch.randn(outputs, depth).bfloat16(),
        torch.randn(outputs),
    )
    _extension.module.allow_bf16_products(pairs)
    try:
        got = linear(x, weight, bias, dtype=torch.float32)
    finally:
        _extension.module.allow_bf16_products(True)
    torch.testing.assert_close(
        got.double(), x.double() @ weight.double().T + bias, atol=1e-5 * depth**0.5, rtol=1e-5
    )


@pytest.mark.parametrize("sizes", [(7, 50, 9000), (33, 401, 70), (300, 200, 1100), (600, 13, 4200)], ids=str)
def test_each_row_and_span_keeps_its_own_scale_with_int8(sizes, isa):
    rows, outputs, depth = sizes
    weight = torch.randint(-127, 128, (outputs, depth)).float()
    weight[:, 0] = 127  # so that int8 holds it exactly
    x = (
        torch.randn(rows, depth) * torch.logspace(-3, 3, rows)[:, None] * torch.logspace(0, 2, depth)
    ).bfloat16()
    got, want = linear(x, quantize(weight, 8), dtype=torch.float32), x.double() @ weight.double().T
    assert ((got - want).norm(dim=1) < 3e-4 * want.norm(dim=1)).all()


@pytest.mark.parametrize("bits", [8, "grouped", 4])
@pytest.mark.parametrize("avx_vnni", [False, True])
def test_integer_products_of_every_size(avx_vnni, bits, isa):
    _extension.module.force_avx_vnni(avx_vnni)
    try:
        for rows, depth in [(1, 33), (2, 2304), (7, 700), (12, 1100), (70, 1300)]:
            weight = rounded(torch.randn(50, depth) * torch.rand(depth), bits)
            x = torch.randn(rows, depth).bfloat16()
            x[0] = weight._values()[0].sign()  # the largest sum that there can be
            got, want = linear(x, weight, dtype=torch.float32), x.double() @ weight._values().double().T
            assert ((got - want).norm(dim=1) < 3e-4 * want.norm(dim=1)).all()
    finally:
        _extension.module.force_avx_vnni(False)


@pytest.mark.parametrize("rows", [1, 2, 9, 12])
@pytest.mark.parametrize("depth", [33, 256, 700, 2304])
def test_each_int4_group_keeps_its_own_scale(rows, depth, backend):
    """Weights that int4 holds exactly, so that the product needs no knowledge of the layout."""
    codes, groups = torch.randint(-7, 8, (50, depth)), -(-depth // 32)
    codes[:, ::32] = -8
    steps = torch.randint(1, 128, (50, groups)) * (torch.randint(2, (50, groups)) * 2 - 1)
    steps[:, 0] = 127
    weight, x = (
        (codes * steps.repeat_interleave(32, 1)[:, :depth]).float(),
        torch.randn(rows, depth).bfloat16(),
    )
    got, want = linear(x, quantize(weight, 4), dtype=torch.float32), x.double() @ weight.double().T
    assert (got - want).norm() < 1e-4 * want.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 4200, 71), (2, 1, 9), (5, 129, 602), (37, 300, 3), (281, 333, 270)], ids=str
)
def test_a_weight_with_contiguous_columns(sizes, dtype, backend):
    rows, outputs, depth = sizes
    x, gate = torch.randn(2, rows, depth)
    weight, bias = torch.randn(depth, outputs + 1).to(dtype)[:, 1:].T, torch.randn(outputs)
    got = linear(x, weight, bias, gate=gate)
    want = (x * torch.nn.functional.silu(gate)).double() @ weight.double().T + bias
    assert_close(got.double(), want, atol=1e-5 * depth**0.5, rtol=1e-5)
    assert backend == "portable" or torch.equal(linear(x[:1], weight, bias, gate=gate[:1]), got[:1])


@pytest.mark.parametrize("bits", [8, "grouped", 4])
def test_rows_and_values_of_a_quantised_weight(bits):
    weight = rounded(torch.randn(50, 330), bits)
    values = linear(torch.eye(330), weight).T
    assert_close(weight._values(), values)
    for rows in (torch.tensor([[3, 49], [3, 0]]), torch.tensor(7), torch.tensor([], dtype=torch.int64)):
        assert torch.equal(weight._values(rows, torch.bfloat16), weight._values()[rows].bfloat16())
        assert weight.to("meta")._values(rows.to("meta")).shape == (*rows.shape, 330)
    part = weight._rows(7, 20)
    assert part.shape == (13, 330) and part._codes.data_ptr() == weight._codes[7].data_ptr()
    assert_close(linear(torch.eye(330), part).T, values[7:20])


@pytest.mark.parametrize("kind", ["rows", "columns", 8, "grouped", 4])
@pytest.mark.parametrize("counts", [(1, 0, 1, 1, 0), (0, 40, 3, 0, 13), (0, 0), (3600, 2)], ids=str)
def test_stacked_experts(counts, kind, backend):
    experts, outputs, depth = len(counts), 21 if max(counts) > 1000 else 210, 300
    x, bias = torch.randn(sum(counts) + 2, depth), torch.randn(experts, outputs)
    weight = values = torch.randn(experts, outputs, depth)
    if kind == "columns":
        weight = weight.mT.contiguous().mT
    elif kind != "rows":
        weight = rounded(weight.flatten(0, 1), kind)
        values = weight._values().view_as(values)
    parts = zip(x[:-2].double().split(counts), values.double(), bias, strict=True)
    want = torch.cat([*(rows @ each.T + shift for rows, each, shift in parts), torch.zeros(2, outputs)])
    got = _grouped(x, weight, torch.tensor(counts).cumsum(0).int(), bias)
    assert_close(got.double(), want, atol=1e-5 * depth**0.5, rtol=1e-5)


def test_bad_offsets_are_refused(backend):
    x, weight = torch.randn(4, 40), torch.randn(2, 5, 40)
    for bad in ([3, 2], [-1, 2], [2, 5], [1, 2, 3], [[1, 2]]):
        with pytest.raises(ValueError, match=r"offsets|weight"):
            _grouped(x, weight, torch.tensor(bad).int())
    with pytest.raises(ValueError, match="offsets must have dtype"):
        _grouped(x, weight, torch.tensor([1, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_six_bits(dtype, backend):
    for rows, depth in [(1, 64), (2, 2304), (7, 576), (12, 1088), (70, 192)]:
        whole = torch.randn(50, depth) * torch.rand(50, 1)
        weight, x = rounding.rounded(whole, 6), torch.randn(rows, depth).to(dtype)
        assert weight.nbytes == 50 * (depth * 6.5 / 8 + 4)
        assert (weight._values() - whole).norm() < 0.02 * whole.norm()
        assert torch.equal(weight._values(torch.tensor([[7, 3]])), weight._values()[None, [7, 3]])
        got, want = linear(x, weight, dtype=torch.float32), x.double() @ weight._values().double().T
        assert ((got - want).norm(dim=1) < 3e-4 * want.norm(dim=1)).all()


def test_six_bits_become_eight_for_ragged_rows():
    whole = torch.randn(5, 48)
    assert torch.equal(rounding.rounded(whole, 6)._values(), rounding.rounded(whole, 8)._values())


def test_six_bits_become_eight_for_a_column_that_all_rows_share():
    whole = torch.randn(3000, 64) + 3
    assert rounding.rounded(whole, 6).nbytes < whole.numel()
    whole[:, 9] = 3 + torch.randn(3000) / 50
    assert torch.equal(rounding.rounded(whole, 6)._values(), rounding.rounded(whole, 8)._values())


@pytest.mark.parametrize(("bits", "dtype"), [(6, torch.float32), (6, torch.bfloat16), (8, torch.float32)])
def test_rounded_values_round_to_themselves(bits, dtype):
    once = rounding.rounded((torch.randn(500, 768) * torch.rand(768)).to(dtype), bits)._values(dtype=dtype)
    assert_close(rounding.rounded(once, bits)._values(dtype=dtype), once)
