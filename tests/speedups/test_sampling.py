"""multinomial and transformers' top-k and top-p, against torch's own bits."""

import itertools
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from patches.decoding_models import build, prompts
from torch.testing import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

import offroad

WIDTH = 5003


@contextmanager
def speedups():
    with warnings.catch_warnings(action="ignore"):  # that transformers is already imported
        offroad.install()
    try:
        yield
    finally:
        offroad.uninstall()


def few(x):
    return x.masked_fill(x < x.topk(20).values[:, -1:], -math.inf)


SCORES = {
    "distinct": lambda x: x,
    "as from bfloat16": lambda x: x.bfloat16().float(),
    "of a few values": lambda x: x.round(),
    "all equal": torch.zeros_like,
    "in order": lambda x: x.round().sort().values,
    "after top-k": lambda x: few(x.round()),
    "one left": lambda x: x.masked_fill(x < x.amax(-1, keepdim=True), -math.inf),
    "far apart": lambda x: x * 1e30,
}


@pytest.mark.parametrize("kind", SCORES)
def test_the_same_scores_are_kept(kind, calls):
    scores = SCORES[kind](torch.randn(3, WIDTH) * 3)
    before = scores.clone()
    warpers = [TopKLogitsWarper(k) for k in (1, 20, 21, 3000, WIDTH + 1)] + [
        TopPLogitsWarper(p, min_tokens_to_keep=least)
        for p, least in itertools.product((0.0, 0.3, 0.9, 0.999, 1.0), (1, 30, WIDTH + 1))
    ]
    want = [warper(None, scores) for warper in warpers]
    with speedups():
        got = [warper(None, scores) for warper in warpers]
    assert_close((got, scores), (want, before), atol=0, rtol=0)
    assert calls() == {("top_k", "native"): 5, ("top_p", "native"): 15}


ODD = {
    "a NaN": lambda x: x.index_fill(1, torch.tensor([7]), math.nan),
    "float16": lambda x: x.half(),
    "strided": lambda x: x[:, ::2],
    "a gradient": lambda x: x.requires_grad_(),
    "no rows": lambda x: x[:0],
}


@pytest.mark.parametrize("kind", ODD)
def test_other_scores_are_left_to_torch(kind, calls):
    scores, warpers = ODD[kind](torch.randn(2, WIDTH)), (TopKLogitsWarper(5), TopPLogitsWarper(0.5))
    want = [warper(None, scores) for warper in warpers]
    with speedups():
        got = [warper(None, scores) for warper in warpers]
    assert_close(got, want, atol=0, rtol=0, equal_nan=True)
    assert got[0].requires_grad == scores.requires_grad and not calls()


@pytest.mark.parametrize(
    ("warper", "value"),
    [(TopPLogitsWarper(0.5), math.inf), (TopPLogitsWarper(0.5), -math.inf), (TopKLogitsWarper(3, -7.0), 0)],
)
def test_infinite_rows_and_other_fill_values(warper, value):
    scores = torch.randn(2, WIDTH).index_fill(0, torch.tensor([1]), value)
    want = warper(None, scores)
    with speedups():
        assert_close(warper(None, scores), want, atol=0, rtol=0)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("is_default", [True, False])
def test_the_same_draws_and_the_same_state_after_them(kind, is_default, calls):
    def draws():
        generator = torch.manual_seed(5) if is_default else torch.Generator().manual_seed(5)
        given, seen = None if is_default else generator, []
        # Odd counts of words between draws, and a normal number that waits in the state.
        for words in (0, 1, 311, 623, 624):
            seen += torch.rand(words, generator=given), torch.randn(1, generator=given)
            seen += (
                torch.multinomial(weights, 1, generator=given),
                weights[0].multinomial(1, True, generator=given),
            )
            seen.append(generator.get_state())
        return seen

    weights = SCORES[kind](torch.randn(4, 8 * 312) * 3).softmax(-1) * 7
    want = draws()
    with speedups():
        assert_close(draws(), want, atol=0, rtol=0)
    assert calls() == {("multinomial", "native"): 10}


@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0, 0.0])
def test_bad_probabilities_get_torchs_error(value):
    weights, state = torch.ones(2, WIDTH), torch.get_rng_state()
    weights[1] = 0
    weights[1, 9] = value
    with speedups(), pytest.raises(RuntimeError, match="probabilit"):
        torch.multinomial(weights, 1)
    assert torch.get_rng_state().equal(state)


def test_threads_that_share_a_generator_each_get_their_own_numbers():
    def draws(workers):
        generator = torch.Generator().manual_seed(1)
        with ThreadPoolExecutor(workers) as pool:
            drawn = pool.map(
                lambda _: torch.multinomial(weights, 1, generator=generator).tolist(), range(2000)
            )
            return sorted(drawn), generator.get_state().tolist()

    weights = torch.ones(2, 2048)
    want = draws(1)
    with speedups():
        assert draws(4) == want


def test_too_many_categories_get_torchs_error():
    with speedups(), pytest.raises(RuntimeError, match="cannot exceed"):
        torch.multinomial(torch.ones(2**24 + 1), 1)


def test_a_warper_under_vmap_or_of_a_replaced_class(monkeypatch):
    class Own(TopKLogitsWarper):
        def __init__(self):
            super().__init__(5)

    monkeypatch.setattr("transformers.generation.logits_process.TopKLogitsWarper", Own)
    scores = torch.randn(2, 3, WIDTH)
    want = Own()(None, scores)
    with speedups():
        assert_close(torch.vmap(lambda rows: Own()(None, rows))(scores), want)
        assert_close(Own()(None, scores[0]), want[0])


def test_other_draws_are_left_to_torch(calls):
    def draws():
        generator = torch.Generator().manual_seed(2)
        others = (weights, 3), (weights.double(), 1), (weights[:, :9], 1), (weights.mT.contiguous().mT, 1)
        return [torch.multinomial(*each, generator=generator) for each in others]

    weights = torch.rand(2, WIDTH)
    want = draws()
    with speedups():
        assert_close(draws(), want)
    assert not calls()


def test_generate_keeps_its_tokens_for_a_seed(calls):
    def talk():
        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 40, "top_p": 0.8, "temperature": 1.5, "max_new_tokens": 20}
        return model.generate(**prompts(5, 3), **options), torch.rand(1)

    model = build("llama", vocab_size=WIDTH)
    want = talk()
    with speedups():
        assert_close(talk(), want)
    assert [calls()[name, "native"] for name in ("top_k", "top_p", "multinomial")] == [20] * 3
