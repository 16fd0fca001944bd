"""The extensions that `extensions` times, each through its own loader."""

import contextlib
import sys
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import torch

from benchmarks import extensions, harness


def bigvgan():
    package = ModuleType("bigvgan")  # its own __init__ needs librosa
    package.__path__ = find_spec("bigvgan").submodule_search_locations
    sys.modules["bigvgan"] = package
    from bigvgan.activations import SnakeBeta
    from bigvgan.alias_free_activation.cuda.activation1d import Activation1d

    x, snake = torch.randn(1, 96, 8192), SnakeBeta(96, alpha_logscale=True)
    fused, plain = (Activation1d(snake, fused=fused) for fused in (True, False))
    # The kernel pads its ends otherwise than the torch layer does.
    yield "BigVGAN activation 96x8192", lambda: fused(x)[..., 6:-6], lambda: plain(x)[..., 6:-6]


def rwkv():
    from rwkv import model

    model.DTYPE, model.DEVICE = torch.float32, "cpu"
    inputs = torch.randn(6, 128, 768) / 4

    def in_torch():
        state, outputs = torch.zeros(12, 64, 64), []
        for r, w, k, v, a, b in inputs.view(6, 128, 12, 1, 64).unbind(1):
            state = state * (-w.exp()).exp() + v.mT @ k + state @ a.mT @ b
            outputs.append((state @ r.mT).flatten())
        return torch.stack(outputs)

    yield "RWKV-7 recurrence 128x768", lambda: model.RWKV7_OP(torch.zeros(12, 64, 64), *inputs), in_torch
    x, weight = torch.randn(1024), torch.randint(0, 256, (1024, 1024), dtype=torch.uint8)
    scales = torch.randn(1024), torch.rand(1024) / 16, torch.randn(1024, 1), torch.rand(1024, 1) / 16
    yield (
        "RWKV int8 product 1x1024x1024",
        lambda: model.cuda_mm8_one(1024, 1024, x, weight, *scales),
        lambda: model.torch_mm8_one(x, weight, *scales),
    )


def race(name, kernel, in_torch):
    case = SimpleNamespace(name=name, dtype=torch.float32, expected=in_torch().double)
    sides = {"ours": lambda _: harness.Contender(kernel), "torch": lambda _: harness.Contender(in_torch)}
    times = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times.append(harness.race(case, sides)[0])
    harness.print_row(
        name, f"{times[0]['ours'] * 1e3:.1f}", *(f"{each['ours'] / each['torch']:.1f}" for each in times)
    )


torch.manual_seed(0)
torch.set_grad_enabled(False)
with contextlib.redirect_stdout(sys.stderr):  # the packages print as they load
    cases = [*bigvgan(), *rwkv()]
harness.print_heading(extensions.TITLE, "kernel", "ms", "over torch", "on two threads")
for each in cases:
    race(*each)
