"""Each rule of the step compiler, against the operator that it stands for."""

import itertools

import pytest
import torch
from support.steps import check, replayed
from torch.nn import functional as F
from torch.testing import assert_close

import offroad
from offroad.ops.attention import attention
from offroad.ops.conv1d import conv1d
from offroad.ops.delta_rule import delta_rule
from offroad.ops.linear import linear
from offroad.speedups.steps import states
from offroad.speedups.steps.program import Program
from offroad.speedups.steps.recorder import record

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

OF_FLOATS = [
    lambda a, b: (
        a + b,
        a - b,
        1.5 - a,
        a * b,
        a * 0.3,
        a / b,
        a / 7,
        1 / a,
        -a,
        a.abs(),
        a**2,
        a**3,
        a.abs() ** -0.5,
    ),
    lambda a, b: (a.abs().sqrt(), a.abs().rsqrt(), a.exp(), a.tanh(), a.sigmoid(), F.silu(a), F.relu(a)),
    lambda a, b: (
        F.gelu(a),
        F.gelu(a, approximate="tanh"),
        a.clamp(-1, 0.5),
        a.clamp(max=0),
        a.maximum(b),
        a.minimum(b),
    ),
    lambda a, b: (
        a > b,
        a <= 0.1,
        a == a,
        a != b,
        a.relu().bool(),
        torch.where(a < 0, a, b),
        a.masked_fill(b > 0, -torch.inf),
    ),
    lambda a, b: (
        a.float() * b,
        a.to(torch.bfloat16),
        a.clone().mul_(b).add_(1),
        a.clone().zero_(),
        a.clone().fill_(2),
    ),
    lambda a, b: (torch.cat([a, b.expand_as(a), a[..., :0]], -1), torch.cat([a, a]), a.mT.contiguous()),
    lambda a, b: (torch.stack([a, -a], -1), torch.stack([a, a.float(), b.expand_as(a)], 1), torch.stack([b])),
]
OF_INTEGERS = [
    lambda a, b: (
        a + b,
        a - 3,
        a * b,
        -a,
        a.abs(),
        a & b,
        a | 5,
        a ^ b,
        a.clamp(0, 9),
        a.float(),
        a * 0.5,
        a / 3,
    ),
    lambda a, b: (
        a < b,
        a >= 1,
        ~(a == b),
        (a > 0) & (b > 0),
        a.bool(),
        a.int(),
        (a > 0).to(torch.float16),
        a.where(a > b, b),
    ),
    lambda a, b: (a // 7, a % 7, a // 1, a >> 2, a >> 70, a >> b, a >> (b & 7)),
]
LAYOUTS = [((2, 3, 37), (37,)), ((2, 1, 300), (2, 1, 1)), ((3, 20000), (3, 20000))]


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_an_operand_that_torch_rounds_first(dtype):
    def step(x, scalar, integers):
        return x + scalar, scalar * x, scalar / x, x * integers, torch.mul(0.1, x), torch.div(0.1, x)

    def make():
        return torch.randn(300).to(dtype), torch.tensor(0.37), torch.randint(9999, (300,))

    fresh = make()
    assert_close(replayed(step, make(), fresh)[0], step(*fresh), atol=0, rtol=0)


@pytest.mark.parametrize("step", OF_FLOATS)
def test_floats(step, isa):
    for dtype, (first, second), strided in itertools.product(FLOATS, LAYOUTS, (False, True)):

        def make(dtype=dtype, first=first, second=second, strided=strided):
            a = (torch.randn(*first, 2) * 3).to(dtype)[..., 0]
            a[..., :4] = torch.tensor([0.0, torch.nan, 60.0, -60.0])
            return a if strided else a.contiguous(), torch.randn(second).to(dtype)

        eps = torch.finfo(dtype).eps
        check(step, make, atol=1e-5 if dtype is torch.float32 else eps / 4, rtol=max(2 * eps, 1e-5))


@pytest.mark.parametrize("step", OF_INTEGERS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers(step, dtype, isa):
    check(step, lambda: [torch.randint(-100, 100, shape).to(dtype) for shape in LAYOUTS[0]])


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_products_norms_and_attention(dtype, isa):
    def step(x, w, bias, q, kv, lengths):
        keys = torch.arange(20)
        mask = ((keys >= 2) & (keys < lengths))[:, None, None]
        gaps = mask & (keys != 4)
        return (
            *(x.sum(-1), x.mean(-1, keepdim=True), x.sum(-1, dtype=torch.float32)),
            *(F.linear(x, w, bias), F.silu(F.linear(x, w[:40])), F.linear(x, w[40:]), x[0] @ w[:, :64]),
            *(
                torch.bmm(q[0], kv[0, :1].expand(4, -1, -1).mT),
                F.layer_norm(x, [70], bias),
                F.rms_norm(x, [70], bias, 1e-5),
            ),
            *(
                F.scaled_dot_product_attention(q, kv, kv, each, enable_gqa=True)
                for each in (None, mask, gaps)
            ),
            F.scaled_dot_product_attention(kv, kv, kv, is_causal=True),
        )

    def make():
        shapes = (2, 3, 70), (70, 70), (70,), (2, 4, 1, 16), (2, 2, 20, 16)
        return *((torch.randn(shape) / 2).to(dtype) for shape in shapes), torch.randint(6, 21, (2, 1))

    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    check(step, make, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [1, 20, 32, 600])
def test_softmax_inner_sums_and_slow_functions(size, dtype, isa):
    def step(x):
        few = x[1:, :, :30]
        return (
            *(x.softmax(-1), x.mT.softmax(-1), x.softmax(-1, dtype=torch.float32)),
            *(x.sum(0), x.sum(1, keepdim=True), x.mean(-2), x[:1].expand(5, -1, -1).sum(0), x.sum(-1)),
            *(few.cos(), (few * 1000).sin(), F.softplus(few * 8), x * x[..., :1], x + x[0, 3, 0]),
        )

    def make():
        x = torch.randn(3, 8, size) * 2
        x[0, 0, 0], x[0, 1, -1], x[0, 2], x[1, 0, 0] = torch.nan, torch.inf, -torch.inf, -torch.inf
        return [x.to(dtype)]

    check(step, make, atol=2e-5, rtol=max(torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize("use", ["copied", "returned", "read", "copied elsewhere", "transposed"])
def test_a_new_state_that_is_copied_over_the_old(use):
    def step(state, other):
        out, new = delta_rule(q, k, v, -g, beta, l2norm=True, state=state, return_state=True)
        (other if use == "copied elsewhere" else state).copy_(new.mT if use == "transposed" else new)
        return out, new if use == "returned" else new * 2 if use == "read" else None

    q, k, v, g, beta = (torch.rand(2, 1, 3, *last) for last in ([16], [16], [16], [], []))
    ours = [torch.rand(2, 3, 16, 16), torch.zeros(2, 3, 16, 16)]
    got, nodes = record(lambda: step(*ours), ours)
    assert len(nodes) - len(states.updated_in_place(nodes)) == (use == "copied")
    program, theirs = Program(nodes), [x.clone() for x in ours]
    for _ in range(3):
        program.run()
        assert_close((got, ours), (step(*theirs), theirs), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [5, 40_000])
def test_loops_keep_denormal_numbers(dtype, size, isa):
    def step():
        return x > 0, x.bool(), x / x, x + x, x.float(), x.float().to(dtype)

    x = torch.ones(size, dtype=dtype)
    got, nodes = record(step, [])
    program = Program(nodes)
    x.fill_(1e-39)
    program.run()
    assert_close(got, step(), atol=0, rtol=0)


def test_large_states_are_updated_in_place_too():
    def step():
        for state in both:
            state.copy_(delta_rule(q, q, q, state=state, return_state=True)[1])

    q, both = torch.rand(4, 1, 16, 128), torch.zeros(2, 4, 16, 128, 128).unbind()
    nodes = record(step, both)[1]
    assert (len(nodes), len(states.updated_in_place(nodes))) == (4, 2)


@pytest.mark.parametrize("use", ["copied", "copied elsewhere", "returned", "state read", "state written"])
def test_a_scan_of_a_clone_that_is_copied_back(use):
    def step(state, other):
        clone = state[1].clone()
        seen = state * 2 if use == "state read" else state.add_(1) * 1 if use == "state written" else None
        out = selective_state_update(clone, x, dt, -A, B, C)
        (other if use == "copied elsewhere" else state)[1].copy_(clone)
        return out, seen, clone if use == "returned" else None

    x, dt, A, B, C = (torch.rand(shape) for shape in ((2, 32), (2, 32), (32, 16), (2, 16), (2, 16)))
    selective_state_update = offroad.resolve(
        "mamba_ssm.ops.triton.selective_state_update.selective_state_update"
    )
    ours = [torch.rand(2, 2, 32, 16), torch.zeros(2, 2, 32, 16)]
    got, nodes = record(lambda: step(*ours), ours)
    assert len(nodes) - len(states.updated_in_place(nodes)) == 2 * (use == "copied")
    program, theirs = Program(nodes), [x.clone() for x in ours]
    for _ in range(3):
        program.run()
        assert_close((got, ours), (step(*theirs), theirs), atol=0, rtol=0)


def test_operators_without_a_rule_run_as_torchs_in_their_place(isa):
    def step(x, index):
        y = torch.zeros(4, 5).index_copy_(0, index, x[:2] + 1)
        y += torch.tensor([1.0, 2, 3, 4, 5])
        return (y.cumsum(0) * 2).topk(2).values + 1, x.long(), x.double().neg().float(), x.amax(0)

    check(step, lambda: (torch.randn(3, 5) * 3, torch.randperm(4)[:2]), left=6)


def test_a_bad_index_raises_as_in_torch(isa):
    with pytest.raises(IndexError):
        replayed(
            lambda i: torch.zeros(4).index_copy_(0, i, torch.ones(1)),
            [torch.tensor([1])],
            [torch.tensor([4])],
        )


def test_layers_are_not_joined_across_a_write_to_their_input():
    def step(x, w):
        y = x + 1
        return F.linear(y, w), F.linear(y.mul_(2), w), F.linear(y, w * 2)

    check(step, lambda: (torch.randn(1, 64), torch.randn(64, 64)), atol=1e-4, rtol=1e-4)


def test_an_input_that_partly_overlaps_what_an_op_writes():
    def step(buffer, weight, q, kv):
        k, v = kv.clone()
        shifted = buffer.clone()
        conv1d(shifted[..., :20], weight, out=shifted[..., 1:])
        return shifted, attention(q, k, v, k_new=k[:, :4], v_new=v[:, :4], seqlens_k=2)[0]

    shapes = (2, 32, 21), (32, 4), (1, 4, 2, 16), (2, 1, 8, 2, 16)
    check(step, lambda: [torch.randn(shape) for shape in shapes], left=2)


def test_a_weight_whose_storage_moves_or_is_freed_between_replays():
    x, weight = torch.randn(1, 64), torch.randn(64, 64)
    result, nodes = record(lambda: linear(x + 1, weight), ())
    program = Program(nodes)
    program.run()
    weight.untyped_storage().resize_(1 << 22)
    weight.normal_()
    program.run()
    assert_close(result, linear(x + 1, weight))
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        program.run()


@pytest.mark.parametrize("shared", ["state", "the same state", "key"])
def test_an_input_that_lies_in_the_output_is_read_first(shared):
    def step(q, k, v, g, beta, state):
        out = (k if shared == "key" else state).clone()
        k, state = (out, state.clone()) if shared == "key" else (k, out)
        if shared == "state":
            out = out.transpose(1, 2)
        return delta_rule(q, k, v, -g, beta, l2norm=True, state=state, out=out)[0]

    def make():
        return [torch.rand(1, 16, 16, *last) for last in ([16], [16], [16], [], [], [16])]

    q, k, v, g, beta, state = fresh = make()
    want = delta_rule(q, k, v, -g, beta, l2norm=True, state=state)[0]
    assert_close(step(*fresh), want)
    assert_close(replayed(step, make(), fresh)[0], want)


def test_a_lazy_copy_of_what_a_call_writes_and_a_loop_then_reads():
    x, weight, total = torch.randn(1, 64), torch.randn(64, 64), torch.zeros(64)

    def step():
        product = F.linear(x, weight)
        return product, product * 2, total.addcmul_(x[0], x[0]) * 2

    (product, doubled, doubled_total), nodes = record(step, [total])
    program = Program(nodes)
    for _ in range(2):
        kept, before = [product._lazy_clone(), total._lazy_clone()], [product.clone(), total.clone()]
        x.normal_()
        program.run()
        assert_close((doubled, doubled_total, kept), (product * 2, total * 2, before), atol=0, rtol=0)


def test_a_loop_over_part_of_a_memory_beyond_two_gigabytes():
    tail, x = torch.empty(2**29 + 64)[-8:], torch.randn(8)  # the rest takes no pages
    program = Program(record(lambda: tail.copy_(x), [tail])[1])
    x.normal_()
    program.run()
    assert torch.equal(tail, x)
