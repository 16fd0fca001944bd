"""Centred STFT and its inverse in real arithmetic, where torch's own cannot run."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.ops._modes import plain_torch
from offroad.patches.token2wav import probes
from offroad.patches.token2wav.probes import Function

_LOUDEST = 100.0  # HiFT clips magnitudes here


def _round_trip(x: Tensor, window: Tensor) -> Tensor:
    spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
    return torch.istft(spectrum.abs() * torch.exp(spectrum.angle() * 1j), 16, 4, window=window)


@functools.cache
def _has_complex(device: torch.device) -> bool:
    window = torch.hann_window(16, dtype=torch.float32, device="cpu")
    return probes.works_on(device, _round_trip, probes.wave(1, 64), window)


def _is_upstreams(x: Tensor) -> bool:
    if x.device.type in ("cuda", "meta"):
        return True
    return x.dtype in (torch.float32, torch.float64) and (x.is_cpu or _has_complex(x.device))


def _basis(size: int, window: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """The windowed DFT as (2 * bins, size), real rows first; and the window, padded to that size."""
    margin = size - len(window)
    window = F.pad(window.float().to(device), (margin // 2, margin - margin // 2))
    turns = torch.arange(size // 2 + 1, device=device)[:, None] * torch.arange(size, device=device) % size
    angles = turns.float() * (2 * math.pi / size)
    # Exactly zero at half a turn, or the last bin's phase would flip between -pi and pi.
    sines = torch.where(2 * turns == size, 0.0, -angles.sin())
    return torch.cat([angles.cos(), sines]) * window, window


def _forward(x: Tensor, size: int, hop: int, window: Tensor) -> tuple[Tensor, Tensor]:
    """Real and imaginary parts in float32, each (..., bins, frames)."""
    with plain_torch(x.device.type):
        padded = F.pad(x.float().unsqueeze(-2), (size // 2, size // 2), mode="reflect").squeeze(-2)
        spectrum = _basis(size, window, x.device)[0] @ padded.unfold(-1, size, hop).mT
        real, imaginary = spectrum.chunk(2, -2)
        return real, imaginary + 0.0  # -0 becomes 0, as torch has it


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """From (..., frames, size) to samples. Not a transposed conv: some devices refuse long ones."""
    count, size = frames.shape[-2:]
    pieces = F.pad(frames, (0, -size % hop)).split(hop, -1)
    shifted = [F.pad(piece, (0, 0, n, len(pieces) - 1 - n)) for n, piece in enumerate(pieces)]
    return sum(shifted[1:], shifted[0]).flatten(-2)[..., size // 2 : (count - 1) * hop + size - size // 2]


def _inverse(magnitude: Tensor, phase: Tensor, size: int, hop: int, window: Tensor) -> Tensor:
    with plain_torch(magnitude.device.type):
        basis, window = _basis(size, window, magnitude.device)
        bins = torch.arange(size // 2 + 1, device=magnitude.device)[:, None]
        # Every bin but the first and the last stands for its mirror image too.
        weighted = magnitude.float() * (1 + (2 * bins % size > 0).float()) / size
        spectrum = torch.cat([weighted * phase.float().cos(), weighted * phase.float().sin()], -2)
        envelope = _overlap_add(window.square().expand(magnitude.shape[-1], size), hop)
        return (_overlap_add(spectrum.mT @ basis, hop) / envelope).to(magnitude.dtype)


def _hift_settings(vocoder: Any) -> tuple[int, int, Tensor]:
    return vocoder.istft_params["n_fft"], vocoder.istft_params["hop_len"], vocoder.stft_window


def hift_forward(original: Function) -> Function:
    probes.require_parameters(original, "x")

    @functools.wraps(original)
    def transform(self: Any, x: Tensor) -> Any:
        if _is_upstreams(x):
            return original(self, x)
        return tuple(part.to(x.dtype) for part in _forward(x, *_hift_settings(self)))

    return transform


def hift_inverse(original: Function) -> Function:
    probes.require_parameters(original, "magnitude phase")

    @functools.wraps(original)
    def inverse(self: Any, magnitude: Tensor, phase: Tensor) -> Any:
        if _is_upstreams(magnitude):
            return original(self, magnitude, phase)
        return _inverse(magnitude.clamp(max=_LOUDEST), phase, *_hift_settings(self))

    return inverse


def polar_forward(original: Function) -> Function:
    """For Kokoro's and StyleTTS2's class, which deals in magnitude and phase."""
    probes.require_parameters(original, "input_data")

    @functools.wraps(original)
    def transform(self: Any, input_data: Tensor) -> Any:
        if _is_upstreams(input_data):
            return original(self, input_data)
        real, imaginary = _forward(input_data, self.filter_length, self.hop_length, self.window)
        magnitude, phase = (real.square() + imaginary.square()).sqrt(), imaginary.atan2(real)
        return magnitude.to(input_data.dtype), phase.to(input_data.dtype)

    return transform


def polar_inverse(original: Function) -> Function:
    probes.require_parameters(original, "magnitude phase")

    @functools.wraps(original)
    def inverse(self: Any, magnitude: Tensor, phase: Tensor) -> Any:
        if _is_upstreams(magnitude):
            return original(self, magnitude, phase)
        return _inverse(magnitude, phase, self.filter_length, self.hop_length, self.window).unsqueeze(-2)

    return inverse
