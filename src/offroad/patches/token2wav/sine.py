"""The sine source: from each sample's frequencies, (batch, samples, harmonics), to their sines.

Phase is summed once a frame and then upsampled. In float32 every rounding is upstream's, since phase
grows without bound and a last bit soon becomes audible.
"""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offroad.patches.token2wav import probes
from offroad.patches.token2wav.probes import Function

_HALF = (torch.float16, torch.bfloat16)
_CYCLE = 1 << 36  # fixed-point phase: it wraps exactly, on devices without float64 too


def _rates(source: Any, frequencies: Tensor, start: Tensor | None) -> Tensor:
    """Cycles a sample. `start` is the initial phase, if the first of these is sample 0."""
    rates = frequencies / source.sampling_rate % 1
    if start is not None:
        rates[:, 0] += start
    return rates


def _frame_rates(source: Any, f0: Tensor, start: Tensor | None) -> Tensor:
    """The rate at the middle of each frame: what a linear downsample gives."""
    scale = float(source.upsample_scale)
    frames = math.floor(f0.shape[1] * (1 / scale))  # rounds as torch does, sometimes a frame short
    if frames == 0:
        raise RuntimeError(f"the sine source needs a whole frame of {scale:g} samples, not {f0.shape[1]}")
    if scale.is_integer():
        step = int(scale)
        before, after = (
            _rates(source, f0[:, offset : frames * step : step], None if offset else start)
            for offset in ((step - 1) // 2, step // 2)
        )
        return (before + after) / 2
    rates = _rates(source, f0, start)
    if f0.is_cpu:
        return F.interpolate(rates.mT, scale_factor=1 / scale, mode="linear").mT
    middles = ((torch.arange(frames, device=f0.device) + 0.5) * scale - 0.5).clamp(min=0)
    index = middles.long()
    before, after = (rates.index_select(1, (index + n).clamp(max=f0.shape[1] - 1)) for n in (0, 1))
    weight = (middles - index)[:, None]
    return before * (1 - weight) + after * weight


def _fixed(cycles: Tensor) -> Tensor:
    return (cycles.float() * _CYCLE).round().long()


def _fraction(fixed: Tensor) -> Tensor:
    return (fixed % _CYCLE).float() / _CYCLE


def _unwrapped(rates: Tensor, carried: Tensor | None, scale: Any, held: bool) -> tuple[Tensor, Tensor]:
    """The angle at each sample, and the sum of rates at each frame."""
    total = rates.cumsum(1) if carried is None else rates.cumsum(1) + carried
    angles = (total * 2 * math.pi).mT * scale
    return F.interpolate(angles, scale_factor=scale, mode="nearest" if held else "linear").mT, total


def _wrapped(rates: Tensor, carried: Tensor | None, scale: int, held: bool) -> tuple[Tensor, Tensor]:
    """As `_unwrapped`, with whole cycles dropped before they can cost precision."""
    total = _fixed(rates).cumsum(1)
    total = (total if carried is None else total + _fixed(carried)) % _CYCLE
    cycles = _fraction(total * scale).mT[..., None].expand(-1, -1, -1, scale)
    if not held:
        # The slope changes at the middle of a frame, and is zero in the first and last half frame.
        slopes = F.pad(rates.mT[..., 1:], (1, 1))[..., None]
        offsets = torch.arange(scale, device=rates.device) + (1 - scale) / 2
        cycles = cycles + offsets * torch.where(offsets < 0, slopes[:, :, :-1], slopes[:, :, 1:])
    return (cycles.contiguous().flatten(2) % 1 * (2 * math.pi)).mT, _fraction(total)


def _pulses(source: Any, f0: Tensor, start: Tensor | None, wrap: bool) -> Tensor:
    """Cosines whose phase restarts just before each voiced stretch."""
    rates = _rates(source, f0, start)
    voiced = source._f02uv(f0[..., :1])
    restarts = (voiced < 1) & (F.pad(voiced[:, 1:], (0, 0, 0, 1), value=1.0) > 0)
    # Counted from 1, so that 0 can mean "none yet" and pick the padding.
    latest = (restarts * torch.arange(1, f0.shape[1] + 1, device=f0.device)[:, None]).cummax(1).values
    total = (_fixed(rates) if wrap else rates).cumsum(1)
    at_restart = F.pad(total, (0, 0, 1, 0)).gather(1, latest.expand_as(total))
    if wrap:
        cycles = _fraction(total - at_restart)
    else:
        cycles = (rates - at_restart.diff(dim=1, prepend=torch.zeros_like(total[:, :1]))).cumsum(1)
    return (cycles * 2 * math.pi).cos()


def _sines(
    source: Any, f0: Tensor, causal: bool, carried: Tensor | None, overlap: int, trim: int
) -> tuple[Tensor, Tensor | None]:
    """The sines, and the phase that the next chunk starts from."""
    scale, dtype = source.upsample_scale, f0.dtype
    if not scale > 0:
        raise ValueError(f"upsample_scale must be positive, not {scale}")
    if causal and not source.training:
        start = source.rand_ini.to(f0.device) if carried is None else None
    else:
        # Drawn even where it cannot reach the result, to keep the random stream.
        start = torch.rand(f0.shape[0], f0.shape[2], device=f0.device)
        start[:, 0] = 0
    if wrap := dtype in _HALF:
        f0 = f0.float()
    if source.flag_for_pulse:
        return _pulses(source, f0, start, wrap).to(dtype), None
    rates = _frame_rates(source, f0, start)
    if wrap and float(scale).is_integer():
        angles, total = _wrapped(rates, carried, int(scale), causal)
    else:
        angles, total = _unwrapped(rates, carried, scale, causal)
    last = total.shape[1] + trim - overlap - 1
    return angles.sin().to(dtype), carried if last < 0 else total.narrow(1, last, 1) % 1


def _compare(cls: type, original: Function, ours: Function, has_causal: bool, carries: bool) -> None:
    f0 = (probes.wave(2, 13, 3) * 400).relu()
    for causal, training, pulse, scale in itertools.product(
        {False, has_causal}, *[(False, True)] * 2, (2, 3)
    ):
        # Not its constructor, which in causal mode draws 259 MB of noise.
        source: Any = object.__new__(cls)
        nn.Module.__init__(source)
        vars(source).update(sampling_rate=1000, voiced_threshold=10, rand_ini=probes.wave(1, 3).abs())
        vars(source).update(causal=causal, training=training, flag_for_pulse=pulse, upsample_scale=scale)
        for more in [(), (f0[:, :1] / 400, 2, 1)][: 1 + carries]:
            state = torch.get_rng_state()
            theirs = original(source, f0, *more), torch.rand(1)
            torch.set_rng_state(state)
            probes.require_same((ours(source, f0, *more), torch.rand(1)), theirs, 1e-4)


def replacement(cls: type, original: Function) -> Function:
    carries = (
        len(probes.require_parameters(original, "f0_values", "f0_values phase_acc next_overlap trim")) > 1
    )
    has_causal = "causal" in cls.__init__.__code__.co_names  # type: ignore[misc]

    def plain(self: Any, f0_values: Tensor) -> Any:
        if f0_values.device.type == "cuda" and f0_values.dtype not in _HALF:
            return original(self, f0_values)
        return _sines(self, f0_values, has_causal and self.causal is True, None, 0, 0)[0]

    def carrying(
        self: Any, f0_values: Tensor, phase_acc: Tensor | None = None, next_overlap: int = 0, trim: int = 0
    ) -> Any:
        if f0_values.device.type == "cuda" and f0_values.dtype not in _HALF:
            return original(self, f0_values, phase_acc, next_overlap, trim)
        sines, carried = _sines(self, f0_values, self.causal is True, phase_acc, next_overlap, trim)
        return (sines, carried) if self.causal else sines

    ours: Function = carrying if carries else plain
    with probes.trial():
        _compare(cls, original, ours, has_causal, carries)
    return functools.wraps(original)(ours)
