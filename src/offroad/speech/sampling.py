"""Sampling for a batch in which each row has its own settings. It keeps no state and reads nothing back."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._murmur import WORD, murmur3
from offroad.speech.options import LONGEST_WINDOW, Options

_SGLANG_RAS_WINDOW, _FISH_RAS_WINDOW = 4, 10


class Settings(NamedTuple):
    """fp32 columns, (batch, 1)."""

    is_sglang: Tensor
    temperature: Tensor
    top_p: Tensor
    top_k: Tensor
    repetition_penalty: Tensor
    repetition_window: Tensor
    ras_temperature: Tensor
    ras_top_p: Tensor


def settings_row(options: Options) -> list[float]:
    return [
        options.sampler == "sglang",
        *(min(getattr(options, name), 1 << 24) for name in Settings._fields[1:]),
    ]


def draws_residuals(options: Options) -> bool:
    return options.sampler == "fish" and options.top_k > 1


def noise(seed: Tensor, step: Tensor, draws: range, ranks: int) -> Tensor:
    """Gumbel noise (draws, batch, ranks) that depends on each row's seed and step alone. Draw 0 is sglang-omni's."""
    draw = torch.arange(draws.start, draws.stop, device=seed.device)[:, None, None]
    hashed = murmur3(
        seed[:, None],
        seed[:, None] * 0,
        step[:, None],
        draw * (1 << 24) + torch.arange(ranks, device=seed.device),
    )
    # Not every device has float64. Near 1, fp32 is exact enough only in the distance from 1.
    log = torch.where(
        hashed >> 31 == 0, (hashed.float() / WORD).log(), ((hashed - WORD).float() / WORD).log1p()
    )
    return -(-log.clamp(-100, -(2.0**-32))).log()


def _filtered(ordered: Tensor, settings: Settings, temperature: Tensor, top_p: Tensor) -> Tensor:
    """Probabilities for logits in falling order. top-p goes by the untempered ones, and drops the rank that crosses it."""
    rank = torch.arange(ordered.shape[1], device=ordered.device)
    beyond = rank >= settings.top_k
    total = ordered.masked_fill(beyond & (settings.is_sglang > 0), -math.inf).softmax(1).cumsum(1)
    dropped = beyond | ((total > top_p) & (rank > 0))
    return (ordered.masked_fill(dropped, -math.inf) / temperature.clamp(min=1e-5)).softmax(1)


def _draw(probabilities: Tensor, order: Tensor, gumbel: Tensor) -> Tensor:
    rank = (probabilities[:, : gumbel.shape[1]].log() + gumbel).argmax(1, keepdim=True)
    return order.gather(1, rank)[:, 0]


def _as_bf16(x: Tensor) -> Tensor:
    """Rounded to nearest even, on devices that lack the type too."""
    bits = x.view(torch.int32)
    return (bits + 0x7FFF + (bits >> 16 & 1) & -0x10000).view(torch.float32)


def candidates(logits: Tensor, history: Tensor, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The logits in falling order, their indices, and their probabilities for the first draw.

    `history` (batch, LONGEST_WINDOW) holds the indices chosen before, newest last, behind -1.
    """
    is_sglang, count = settings.is_sglang > 0, logits.shape[1]
    logits = torch.where(is_sglang, _as_bf16(logits), logits)
    age = torch.arange(LONGEST_WINDOW, 0, -1, device=logits.device)
    recent = torch.where((history >= 0) & (age <= settings.repetition_window), history, count)
    seen = logits.new_zeros(logits.shape[0], count + 1).scatter(1, recent, 1.0)[:, :count] > 0
    penalty = settings.repetition_penalty
    logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)

    last = history[:, -_SGLANG_RAS_WINDOW:]
    repeats = (last[:, :, None] == last[:, None]).sum((1, 2))[:, None] > _SGLANG_RAS_WINDOW
    loosened = is_sglang & repeats & (last[:, :1] >= 0)
    temperature = torch.where(loosened, settings.ras_temperature, settings.temperature)
    ordered, order = logits.sort(dim=1, descending=True, stable=True)
    return (
        ordered,
        order,
        _filtered(ordered, settings, temperature, torch.where(loosened, settings.ras_top_p, settings.top_p)),
    )


def choose_token(logits: Tensor, history: Tensor, step: Tensor, settings: Settings, gumbel: Tensor) -> Tensor:
    """An index into the logits for each row. `gumbel` holds one draw, or two if any row has Fish's sampler."""
    ordered, order, probabilities = candidates(logits, history, settings)
    choice = _draw(probabilities, order, gumbel[0])
    if len(gumbel) == 1:
        return choice
    # Fish draws again if the token is a recent one, among which it never counts a turn's first.
    age = torch.arange(_FISH_RAS_WINDOW, 0, -1, device=logits.device)
    repeated = ((history[:, -_FISH_RAS_WINDOW:] == choice[:, None]) & (age < step[:, None])).any(1)
    again = _draw(
        _filtered(ordered, settings, settings.ras_temperature, settings.ras_top_p), order, gumbel[1]
    )
    return torch.where(repeated & (settings.is_sglang[:, 0] == 0), again, choice)


def choose_residual(logits: Tensor, settings: Settings, gumbel: Tensor) -> Tensor:
    ordered, order = logits.sort(dim=1, descending=True, stable=True)
    drawn = _draw(_filtered(ordered, settings, settings.temperature, settings.top_p), order, gumbel)
    return torch.where(settings.is_sglang[:, 0] > 0, order[:, 0], drawn)
