"""An op's parts by name, and its comparison with the reference."""

from functools import lru_cache
from importlib import import_module

import torch

from offroad.ops._selfcheck import copied, mismatch


def parts(name):
    op, cases, reference = (
        import_module(f"offroad.ops.{name}{part}") for part in ("", ".cases", ".reference")
    )
    return op._op, cases, reference


def assert_right(name, call, device="cpu", wrap=lambda run: run):
    op, _, reference = parts(name)
    assert mismatch(op, wrap(op), reference.run, call, device) is None


@lru_cache(64)
def _answered(name, seed):
    _, cases, reference = parts(name)
    call = copied(cases.sample(seed), "cpu")
    return call, reference.run(call)


def mismatch_on_sample(name, seed, device="cpu", wrap=lambda run: run):
    """The reference takes most of a test's time, so neighbouring tests share its answers."""
    op, cases, _ = parts(name)

    def reference(call):
        after, results = _answered(name, seed)
        for tensor, value in zip(op.written(call), op.written(after), strict=True):
            tensor.copy_(value)
        return results

    return mismatch(op, wrap(op), reference, cases.sample(seed), device)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def same(a, b):
    """Equal, with NaN equal to itself."""
    return torch.allclose(a.cpu().double(), b.cpu().double(), rtol=0, atol=0, equal_nan=True)
