"""The loops that route experts and look up rows, against torch's operators."""

import pytest
import torch
from support.steps import check, replayed
from torch.nn import functional as F

EXACT = {"atol": 0, "rtol": 0}


def table(dtype, strided, *shape):
    values = (torch.randn(*shape, 2) * 20).to(dtype)[..., 0]
    return values if strided else values.contiguous()


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.int64, torch.bool])
def test_reading_and_writing_by_indices(dtype, strided, isa):
    def step(x, i, j, each):
        written = x.clone()
        written[i] = x[:3]
        written[:, j[:, 0]] = x[0, 0]
        written[i[:2], j[:, 0]] = x[0, :2]
        return (
            *(x[i], x[:, i], x[..., j], x[i, j], x[:, j, i], x[i[:1], i, i], x[i.int()], x[i[:0]]),
            *(F.embedding(j, x[0]), x.index_select(-1, j[:, 0]), x.gather(1, each), x.gather(-1, each)),
            *(written, x.index_put((i,), x[0]), x.index_copy(1, j[:, 0], x[:, :2])),
            *(x.scatter(1, each, x), x.clone().scatter_(-1, each, 1)),
        )

    def make():
        i, j = torch.randperm(5)[:3] - 5 * torch.tensor([0, 1, 0]), torch.randperm(5)[:2, None]
        return table(dtype, strided, 5, 6, 37), i, j, torch.randint(6, (4, 3, 9))

    check(step, make, **EXACT)


def test_many_rows_are_read_on_several_threads():
    check(F.embedding, lambda: (torch.randint(50, (3, 40)), torch.randn(50, 700)), **EXACT)


def test_forms_without_a_rule():
    def step(x, i):
        added = x.index_put((i,), x[0], accumulate=True)
        return x[i, :, i], added, x.double()[i], x.histc(4), x.cumsum(0), x.index_put((i[None],), x[0])

    check(step, lambda: (torch.randn(4, 3, 4), torch.randint(4, (2,))), left=7)


@pytest.mark.parametrize(
    ("step", "bad"),
    [
        (lambda x, i: x[i], 4),
        (lambda x, i: x[i], -5),
        (lambda x, i: x[i * 0, i], 4),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.index_select(1, i), -1),
        (lambda x, i: x.gather(1, i[None]), 4),
        (lambda x, i: x.scatter(0, i[None], 1.0), -1),
        (lambda x, i: x.index_put((i,), x[0]), 2**62),
    ],
)
def test_a_bad_index_raises(step, bad, isa):
    x = torch.randn(4, 4)
    with pytest.raises(IndexError, match="out of bounds"):
        replayed(step, [x, torch.tensor([1])], [x, torch.tensor([bad])])


@pytest.mark.parametrize("size", [1, 8, 33, 256, 1024])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.int64])
def test_equal_items_are_ranked_as_torch_ranks_them(dtype, size):
    def step(x):
        counts = {0, 1, min(size, 4), min(size, 8), size}
        tops = [x.topk(k, largest=a, sorted=b) for k in counts for a in (True, False) for b in (True, False)]
        sorts = (
            x.sort(),
            x.sort(descending=True),
            x.sort(stable=True, descending=True),
            x.sort(dim=0),
            x.topk(2, dim=0),
        )
        return [tuple(pair) for pair in (*tops, *sorts)]

    def make():
        x = (torch.randn(5, size) * 4).round()
        if dtype.is_floating_point:
            x[0, ::7], x[1, ::5], x[2, ::3] = torch.nan, -torch.inf, -0.0
        return [x.to(dtype)]

    check(step, make, **EXACT)


@pytest.mark.parametrize("experts", [2, 7, 32, 60, 384])
def test_counting_each_experts_tokens(experts, isa):
    def step(ids, noise):
        counts = ids.float().histc(experts, 0, experts - 1)
        sums = counts.cumsum(0, dtype=torch.int32), (ids > 1).cumsum(-1), ids[:8].view(2, 4).cumsum(0)
        return counts, noise.histc(experts, -2, 3), noise[1:].cumsum(0, dtype=torch.int64), *sums

    def make():
        noise = torch.randn(500) * 2
        noise[:3] = torch.tensor([torch.nan, -2, 3])
        return torch.cat([torch.arange(-1, experts + 1), torch.randint(experts, (20,))]), noise

    check(step, make, **EXACT)
