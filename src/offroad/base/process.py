"""The state of this process."""

import os

# Whether offroad is installed here, for patched code that outlives `uninstall`.
active = False

# Set to the device once the program has asked for CUDA, so that the workers it starts see one too.
ASKED = "OFFROAD_ASKED"

# Holds the id of the process that asked for a report. Where `offroad run` cannot become the program, it leaves
# UNCLAIMED there, and the next Python to start puts in its own: launchers may stand between the two.
REPORT, UNCLAIMED = "OFFROAD_REPORT", "unclaimed"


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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
