"""Drawing a token as transformers does, under offroad and without."""

import timeit
import warnings

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import offroad
from benchmarks import harness

TITLE = "Sampling"
VOCABULARIES = (49_152, 248_320)
SETTINGS = {
    "no filter": [],
    "top-k 20, top-p 0.9": [TopKLogitsWarper(20), TopPLogitsWarper(0.9)],
    "top-p 0.9": [TopPLogitsWarper(0.9)],
}


def _race(rows, warpers):
    """The best seconds a token, without offroad and with."""

    def draw(scores):
        for warper in warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1).item()

    best, tokens = [float("inf")] * 2, [[], []]
    for turn in range(2 * harness.ROUNDS):
        with warnings.catch_warnings(action="ignore"):  # that transformers is already imported
            offroad.install(fast_linear=bool(side := turn % 2))
        torch.manual_seed(0)
        seconds = timeit.timeit(lambda drawn=tokens[side]: drawn.extend(map(draw, rows)), number=1)
        best[side] = min(best[side], seconds / len(rows))
    offroad.uninstall()
    assert tokens[0] == tokens[1]
    return best


def print_table():
    harness.print_heading(f"{TITLE}, milliseconds a token: torch; offroad", "vocabulary", *SETTINGS)
    for size in VOCABULARIES:
        rows = (3 * torch.randn(16, 1, size)).bfloat16().float().unbind()
        times = (_race(rows, warpers) for warpers in SETTINGS.values())
        harness.print_row(f"{size:,}", *(f"{theirs * 1e3:.2f}; {ours * 1e3:.2f}" for theirs, ours in times))
