"""An op's parts by name, and its comparison with the reference."""

from importlib import import_module

import torch

from offroad.ops._selfcheck import mismatch


def parts(name):
    op, cases, reference = (
        import_module(f"offroad.ops.{name}{part}") for part in ("", ".cases", ".reference")
    )
    return op._op, cases, reference


def assert_right(name, call, device="cpu", wrap=lambda run: run):
    op, _, reference = parts(name)
    assert mismatch(op, wrap(op), reference.run, call, device) is None


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def same(a, b):
    """Equal, with NaN equal to itself."""
    return torch.allclose(a.cpu().double(), b.cpu().double(), rtol=0, atol=0, equal_nan=True)
