"""Records a step, and replays it on other values."""

from torch.testing import assert_close

from offroad.speedups.steps.program import Program
from offroad.speedups.steps.recorder import record


def replayed(step, inputs, fresh):
    """Records on `inputs`, replays on `fresh`, and also returns what was left to torch."""
    results, nodes = record(lambda: step(*inputs), ())
    program = Program(nodes)
    for x, values in zip(inputs, fresh, strict=True):
        x.copy_(values)
    program.run()
    return results, program.left_to_torch


def check(step, make, left=0, **tolerances):
    fresh = make()
    got, calls = replayed(step, make(), fresh)
    assert_close(got, step(*fresh), equal_nan=True, **tolerances)
    assert calls == left
