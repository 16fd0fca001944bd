"""Sampling from a large vocabulary, with torch's bits and its generator's state.

Each function returns None, with nothing changed, to leave a call and any error in it to torch.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from offroad.base import options, report
from offroad.ops import _extension

LEAST_WIDTH, _MOST_WIDTH = 2048, 1 << 24  # torch draws from no more
_CHECK, _DRAW, _TOP_K, _ASCENDING, _TOP_P = map(
    _extension.Kernel, ("check_weights", "draw", "top_k", "ascending", "top_p")
)


def is_vocabulary(rows: Tensor) -> bool:
    return rows.dim() == 2 and LEAST_WIDTH <= rows.shape[1] <= _MOST_WIDTH and options.backend != "portable"


def _run(kernel: _extension.Kernel, *fields: Any) -> Tensor | None:
    results = kernel.run(fields)
    return results[0] if type(results) is tuple else None


def top_k(scores: Tensor, k: int) -> Tensor | None:
    return _run(_TOP_K, scores, k)


def top_p(scores: Tensor, p: float, least_kept: int) -> Tensor | None:
    """As by an unstable ascending sort, a softmax and a cumulative sum."""
    if (ordered := _run(_ASCENDING, scores)) is None:
        return None
    return _run(_TOP_P, scores, ordered, ordered.softmax(-1), 1.0 - p, least_kept)


def _draw(probabilities: Tensor, generator: torch.Generator | None) -> Tensor | None:
    if type(_CHECK.run((probabilities,))) is not tuple:
        return None
    # The numbers that torch's own variates start from. Only an operator can take them safely among threads.
    uniforms = torch.rand(probabilities.shape, generator=generator, dtype=torch.float64, device="cpu")
    return _run(_DRAW, probabilities, uniforms.view(torch.int64))


@cache
def _draws_as_torch() -> bool:
    """torch does not promise how it draws."""
    ours, theirs = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
    probabilities = torch.ones((4, LEAST_WIDTH), dtype=torch.float32, device="cpu")
    expected = probabilities.new_empty((4, 1), dtype=torch.int64)
    torch.multinomial(probabilities, 1, generator=theirs, out=expected)  # that form is still torch's
    drawn = _draw(probabilities, ours)
    return drawn is not None and drawn.equal(expected) and ours.get_state().equal(theirs.get_state())


def multinomial(
    probabilities: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None
) -> Tensor | None:
    rows = probabilities[None] if probabilities.dim() == 1 else probabilities
    if num_samples != 1 or not is_vocabulary(rows) or not _draws_as_torch():
        return None
    if (drawn := _draw(rows, generator)) is None:
        return None
    report.count(("multinomial", "native", "cpu"))
    return drawn if rows is probabilities else drawn[0].clone()
