"""Sampling from (batch, vocabulary). With `indices`, each token is drawn from the row that it names.

The distributions are upstream's. The tokens that a given seed draws from them are not.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS, INTEGERS
from offroad.shims._common import overwrite, require
from offroad.shims.flashinfer._draws import Seed, Source, drawn, in_top_k, in_top_p, per_row, renormalised
from offroad.shims.flashinfer._later import KEYWORDS, later_keywords
from offroad.shims.flashinfer._tensors import check, check_choice, check_indices, check_writable

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]
KERNELS, OLDER_KEYWORDS = __all__, KEYWORDS

_Tokens = Tensor | tuple[Tensor, Tensor]


def _rows(name: str, x: Tensor, check_nan: bool = False) -> Tensor:
    check(name, x, ["batch", "vocabulary"], (*FLOATS, torch.float64))
    if x.shape[1] == 0:
        raise InputError(f"{name} has an empty vocabulary")
    if check_nan and x.isnan().any():
        raise InputError(f"{name} contains NaN")
    return x.float()


def _weights(probs: Tensor, check_nan: bool) -> Tensor:
    """NaN is never drawn."""
    probs = _rows("probs", probs, check_nan)
    return torch.where(probs > 0, probs, 0)


def _weights_of_logits(logits: Tensor, check_nan: bool) -> Tensor:
    """One NaN or +inf would make a softmax's whole row NaN. The first is never drawn, and the second wins."""
    return _rows("logits", logits, check_nan).nan_to_num(-math.inf, neginf=-math.inf).softmax(-1)


def _picked(probs: Tensor, indices: Tensor | None) -> Tensor:
    if indices is None:
        return probs
    check_indices("indices", indices, "batch", probs.device)
    require((indices >= 0) & (indices < len(probs)), f"indices must lie within the {len(probs)} rows")
    return probs.index_select(0, indices)


def _sample(weights: Tensor, indices: Tensor | None, source: Source, return_valid: bool) -> _Tokens:
    tokens = drawn(weights, source.uniform(len(weights), 1, weights.device))
    tokens = tokens.to(torch.int32 if indices is None else indices.dtype)
    return (tokens, (weights > 0).any(-1)) if return_valid else tokens


@later_keywords
def softmax(
    logits: Tensor, temperature: float | Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """As upstream's does, a temperature of 0 makes all tokens equally likely."""
    logits = _rows("logits", logits)
    if temperature is not None:
        each = per_row("temperature", temperature, logits)
        logits = logits * torch.where(each == 0, 0, 1 / each)
    return logits.softmax(-1)


def top_p_renorm_probs(probs: Tensor, top_p: float | Tensor, is_deterministic: bool = False) -> Tensor:
    probs = _rows("probs", probs)
    return renormalised(probs, in_top_p(probs, top_p))


@later_keywords
def top_k_renorm_probs(probs: Tensor, top_k: int | Tensor) -> Tensor:
    wide = _rows("probs", probs)
    return renormalised(wide, in_top_k(wide, top_k)).to(probs.dtype)


top_p_renorm_prob, top_k_renorm_prob = top_p_renorm_probs, top_k_renorm_probs


def top_k_mask_logits(logits: Tensor, top_k: int | Tensor) -> Tensor:
    return torch.where(in_top_k(_rows("logits", logits), top_k), logits, -math.inf)


@later_keywords
def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> _Tokens:
    weights = _picked(_weights(probs, check_nan), indices)
    return _sample(weights, indices, Source(generator, seed, offset), return_valid)


@later_keywords
def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
) -> _Tokens:
    probs = _weights_of_logits(logits, check_nan)
    return sampling_from_probs(probs, indices, generator=generator, seed=seed, offset=offset)


@later_keywords
def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> _Tokens:
    """With `indices`, `top_p` has an item for each row of `probs`."""
    weights = _weights(probs, check_nan)
    weights = _picked(weights * in_top_p(weights, top_p), indices)
    return _sample(weights, indices, Source(generator, seed, offset), return_valid)


@later_keywords
def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> _Tokens:
    """With `indices`, `top_k` has an item for each token drawn."""
    weights = _picked(_weights(probs, check_nan), indices)
    return _sample(weights * in_top_k(weights, top_k), indices, Source(generator, seed, offset), return_valid)


@later_keywords
def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: float | Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> _Tokens:
    """With `indices`, `min_p` has an item for each token drawn."""
    weights = _picked(_weights(probs, check_nan), indices)
    kept = weights >= weights.amax(-1, keepdim=True) * per_row("min_p", min_p, weights)
    return _sample(weights * kept, indices, Source(generator, seed, offset), return_valid)


@later_keywords
def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
) -> _Tokens:
    """With `indices`, both filters have an item for each row of `probs`."""
    check_choice("filter_apply_order", filter_apply_order, ("top_k_first", "joint"))
    weights = _weights(probs, check_nan)
    kept = in_top_k(weights, top_k)
    if filter_apply_order == "top_k_first":
        weights = renormalised(weights, kept)
    weights = _picked(weights * (kept & in_top_p(weights, top_p)), indices)
    return _sample(weights, indices, Source(generator, seed, offset), return_valid)


@later_keywords
def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: int | Tensor,
    top_p: float | Tensor,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
) -> _Tokens:
    probs = _weights_of_logits(logits, check_nan)
    return top_k_top_p_sampling_from_probs(
        probs, top_k, top_p, indices, filter_apply_order, generator=generator, seed=seed, offset=offset
    )


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: Seed = None,
    offset: Seed = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The drafts up to the first that is rejected, one token of the target's, and then -1.

    Also counts the drafts that would pass on their own, and those that are emitted. Given counts are added to.
    """
    check("draft_probs", draft_probs, ["batch", "drafts", "vocabulary"])
    (batch, drafts, vocabulary), device = draft_probs.shape, draft_probs.device
    check("draft_token_ids", draft_token_ids, [batch, drafts], INTEGERS, device)
    check("target_probs", target_probs, [batch, drafts + 1, vocabulary], device=device)
    totals = {
        "maybe_output_accepted_token_num": maybe_output_accepted_token_num,
        "maybe_output_emitted_draft_token_num": maybe_output_emitted_draft_token_num,
    }
    for name, total in totals.items():
        if total is not None:
            check_indices(name, total, batch, device)
            check_writable(**{name: total})
    ids = draft_token_ids.long()
    require(
        (ids >= 0) & (ids < vocabulary), f"draft_token_ids must lie within the vocabulary of {vocabulary}"
    )

    uniform = Source(generator, seed, offset).uniform(batch, drafts + 1, device)
    proposed, wanted = (x.gather(2, ids[..., None])[..., 0].float() for x in (draft_probs, target_probs))
    passes = uniform[:, :-1] * proposed < wanted
    emitted = ((~passes).cumsum(1) == 0).sum(1)
    sequence = torch.arange(batch, device=device)
    target = target_probs[sequence, emitted].float()
    rest = (target - F.pad(draft_probs, (0, 0, 0, 1))[sequence, emitted]).clamp(min=0)
    last = drawn(torch.where((rest > 0).any(-1, keepdim=True), rest, target), uniform[:, -1:])
    place = torch.arange(drafts + 1, device=device) - emitted[:, None]
    tokens = torch.where(place < 0, F.pad(ids, (0, 1)), torch.where(place == 0, last[:, None], -1))
    accepted, emitted = (
        count.int() if total is None else overwrite(total, total + count)
        for total, count in zip(totals.values(), (passes.sum(1), emitted), strict=True)
    )
    return tokens.int(), accepted, emitted
