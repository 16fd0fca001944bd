"""FlashInfer's sampling draws from the distributions that it defines."""

import math

import pytest
import torch
from support.ops import ints
from support.oracles import close

from offroad.base.errors import InputError
from offroad.shims.flashinfer import sampling, top_k

PROBS = torch.tensor([[0.1, 0.4, 0.0, 0.25, 0.1, 0.15], [0.5, 0.05, 0.3, 0.15, 0.0, 0.0]])
DRAWS = 20000
ROWS = torch.arange(2).repeat_interleave(DRAWS)


def follows(tokens, weights):
    want = weights / weights.sum()
    got = torch.bincount(tokens, minlength=len(want)) / len(tokens)
    assert torch.equal(got > 0, want > 0) and (got - want).abs().max() < 2.5 / len(tokens) ** 0.5


@pytest.mark.parametrize("source", [{}, {"seed": 2**64 - 1, "offset": 4}])
@pytest.mark.parametrize(
    ("name", "arguments", "options", "kept"),
    [
        ("sampling_from_probs", (), {}, ["111111", "111111"]),
        ("sampling_from_logits", (), {}, ["111111", "111111"]),
        ("top_k_sampling_from_probs", (2,), {}, ["010100", "101000"]),
        ("top_k_sampling_from_probs", (torch.tensor([4, 1])[ROWS],), {}, ["111111", "100000"]),  # a tie
        ("top_k_sampling_from_probs", (torch.tensor([-1, 99])[ROWS],), {}, ["111111", "111111"]),
        ("top_p_sampling_from_probs", (torch.tensor([0.7, 0.0]),), {}, ["010101", "100000"]),
        ("top_p_sampling_from_probs", (1.0,), {}, ["111111", "111111"]),
        ("min_p_sampling_from_probs", (0.5,), {}, ["010100", "101000"]),
        ("top_k_top_p_sampling_from_probs", (2, 0.55), {}, ["010000", "100000"]),
        ("top_k_top_p_sampling_from_logits", (ints(3, 2), 0.7), {}, ["010100", "101000"]),
        ("top_k_top_p_sampling_from_probs", (2, 0.55), {"filter_apply_order": "joint"}, ["010100", "101000"]),
        ("top_k_top_p_sampling_from_logits", (3, 0.7), {"filter_apply_order": "joint"}, ["010101", "101000"]),
    ],
)
def test_the_distribution(name, arguments, options, kept, source):
    x = PROBS.log() + 3 if name.endswith("logits") else PROBS
    tokens = getattr(sampling, name)(x, *arguments, ROWS, **options, **source)
    assert tokens.dtype == ROWS.dtype
    for drawn, probs, marks in zip(tokens.view(2, -1), PROBS, kept, strict=True):
        follows(drawn, probs * torch.tensor(list(map(int, marks))))
    placed = [value.to("meta") if torch.is_tensor(value) else value for value in (x, *arguments, ROWS)]
    assert getattr(sampling, name)(*placed, **options, **source).shape == ROWS.shape


def test_where_the_random_numbers_come_from():
    def draw(**source):
        tokens = sampling.sampling_from_probs(torch.full((50, 100), 0.01), **source)
        assert tokens.dtype == torch.int32
        return tokens.tolist()

    generator, state = torch.Generator().manual_seed(1), torch.get_rng_state()
    first = draw(generator=generator)
    assert first != draw(generator=generator) and first == draw(generator=generator.manual_seed(1))
    first = draw(seed=1, offset=2)
    assert first == draw(seed=torch.tensor([1]), offset=torch.full([50], 2, dtype=torch.uint64))
    assert first not in (draw(seed=2, offset=2), draw(seed=1, offset=3), draw(seed=2, offset=1))
    assert torch.equal(state, torch.get_rng_state()) and draw() != draw()


def test_a_row_with_nothing_to_draw():
    probs = torch.tensor([[math.nan] * 3, [0, 0, 0], [math.nan, 0, 1]])
    tokens, valid = sampling.top_k_top_p_sampling_from_probs(probs, 2, 0.5, return_valid=True)
    assert tokens.tolist() == [0, 0, 2] and valid.tolist() == [False, False, True]


def test_filters_and_softmax():
    kept = torch.tensor([[0, 1, 0, 1, 0, 0], [1, 0, 1, 1, 0, 0]]).bool()
    want = PROBS * kept / (PROBS * kept).sum(1, keepdim=True)
    close(sampling.top_k_renorm_probs(PROBS, ints(2, 3)), want)
    close(sampling.top_p_renorm_probs(PROBS, torch.tensor([0.6, 0.9])), want)
    assert torch.equal(
        sampling.top_k_mask_logits(PROBS.half(), ints(2, 3)), PROBS.half().where(kept, -math.inf)
    )
    close(sampling.softmax(PROBS, torch.tensor([0.5, 0])), (PROBS * torch.tensor([[2], [0]])).softmax(1))
    assert sampling.softmax(PROBS.half()).dtype == torch.float32


def test_speculation_emits_the_targets_distribution():
    draft, target = PROBS[1].expand(DRAWS, 2, -1), PROBS[0].expand(DRAWS, 3, -1)
    proposed, before = (
        torch.multinomial(draft[:, 0], 2, True).int(),
        torch.full([DRAWS], 7, dtype=torch.int32),
    )
    tokens, accepted, emitted = sampling.chain_speculative_sampling(draft, proposed, target, before)
    assert accepted is before and torch.equal((tokens >= 0).sum(1), emitted + 1)
    for place in range(3):
        follows(tokens[emitted >= place, place], PROBS[0])
    assert torch.equal(tokens[emitted == 2, :2], proposed[emitted == 2])
    chance = PROBS.amin(0).sum()
    assert abs(accepted.float().mean() - 7 - 2 * chance) < 0.02
    assert abs(emitted.float().mean() - chance - chance**2) < 0.02


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda: sampling.sampling_from_probs(PROBS[0]), "probs must have shape"),
        (lambda: sampling.sampling_from_probs(PROBS, ints(2)), "indices must lie"),
        (lambda: sampling.sampling_from_probs(PROBS, seed=1), "offset is missing"),
        (lambda: sampling.sampling_from_logits(PROBS / 0, check_nan=True), "logits contains NaN"),
        (lambda: sampling.top_k_sampling_from_probs(PROBS, ints(1, 0)), "top_k must not be 0"),
        (lambda: sampling.top_p_sampling_from_probs(PROBS, torch.ones(3)), "top_p must have shape"),
        (lambda: sampling.top_k_top_p_sampling_from_probs(PROBS, 1, 1, None, "both"), "filter_apply_order"),
    ],
)
def test_bad_input(call, fault):
    with pytest.raises(InputError, match=fault):
        call()


def test_top_k_and_its_ties():
    assert top_k(PROBS, 2)[1].tolist() == [[1, 3], [0, 2]]
    for tie_break, last in ((1, 0), (2, 4)):
        values, indices = top_k(PROBS[:1], 4, tie_break=tie_break)
        assert indices.tolist() == [[1, 3, 5, last]] and torch.equal(values, PROBS[:1].topk(4).values)


def test_the_keywords_of_later_releases():
    got = sampling.top_k_renorm_probs(PROBS, 2, is_deterministic=True)
    assert torch.equal(got, sampling.top_k_renorm_probs(PROBS, top_k=2))
    close(sampling.softmax(PROBS, temperature=0.5, out=None, batch_invariant=False), (2 * PROBS).softmax(1))
    with pytest.raises(NotImplementedError, match="temperature"):
        sampling.sampling_from_logits(PROBS, temperature=0.5)


def test_a_logit_that_overflowed_wins_and_nan_is_passed_over():
    logits = torch.tensor([[0, torch.inf, 5], [-50, torch.nan, 50]])
    assert sampling.sampling_from_logits(logits).tolist() == [1, 2]
    assert sampling.top_k_top_p_sampling_from_logits(logits, 2, 0.9).tolist() == [1, 2]
