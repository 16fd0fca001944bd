"""What the hooks and the ops share in one process. Standard library only."""

import os

BACKENDS = ("native", "portable", "triton")
DEVICES = ("auto", "cpu", "mps", "npu", "xpu", "cuda")

# Whether offroad is installed in this process, for patched code that outlives `uninstall`.
active = False

# The back end that the user forced, if any.
backend: str | None = None

# Whether a program's linear layers may go through the linear op.
fast_linear = True

# Where the program's CUDA requests go.
device = "auto"

# Calls by (op, back end, device type).
calls: dict[tuple[str, str, str], int] = {}


def _forked_without_exec() -> bool:
    """Whether this process is a fork, even one made before offroad was imported (Linux only)."""
    try:
        with open("/proc/self/stat", "rb") as file:
            flags = int(file.read().rpartition(b")")[2].split()[6])
    except (OSError, ValueError, IndexError):
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


# OpenMP's threads do not survive a fork, and waiting for them hangs.
forked = _forked_without_exec()


def _after_fork() -> None:
    global forked
    forked = True
    calls.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
