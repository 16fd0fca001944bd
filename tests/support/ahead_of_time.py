"""python ahead_of_time.py TARGET: compiles the Triton launches of real calls for a GPU that is not here.

Prints, as JSON, the shared memory that each needs.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from offroad.ops.attention.triton import launches, selfcheck

# With the shared memory that one block may have.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 64 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


class Driver:
    """Enough for Triton to specialise and compile as it would at a launch."""

    def __init__(self, target):
        self.get_current_target = lambda: target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(name, *shapes):
    target, limit = TARGETS[name]
    triton.runtime.driver.set_active(Driver(target))
    rows = []
    for shape in shapes:
        dtype, dim, *wanted = shape.split(",")
        for case, call in selfcheck.calls(getattr(torch, dtype), int(dim), int(dim)).items():
            for kernel, programs, arguments in launches.plan(call, limit, False)[0] if case in wanted else ():
                compiled = kernel.warmup(grid=(programs,), **arguments)
                binary = compiled.asm["cubin" if target.backend == "cuda" else "hsaco"]
                rows.append(
                    {
                        "call": f"{case} {dtype} {dim}",
                        "kernel": kernel.__name__,
                        "shared": compiled.metadata.shared,
                        "bytes": len(binary),
                        "has_mma": "mma" in compiled.asm.get("ptx", ""),
                    }
                )
    print(json.dumps({"limit": limit, "kernels": rows}))


if __name__ == "__main__":
    main(*sys.argv[1:])
