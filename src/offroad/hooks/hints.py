"""The next step, for a program that ends because a module is missing."""

import atexit
import functools
import sys

_TRITON = {
    "linux": "`pip install triton` lets offroad run its kernels without a GPU, slowly.",
    "win32": "`pip install triton-windows` may let offroad run its kernels without a GPU, slowly.",
}
_NO_TRITON = "Triton is published only for Linux: use a Linux container, or turn the program's kernels off."


@functools.cache
def expect_missing_triton() -> None:
    """The import fails as it would without offroad, since many programs carry on without Triton."""
    atexit.register(_explain)


def _explain() -> None:
    error = getattr(sys, "last_value", None)
    while error is not None and not (isinstance(error, ModuleNotFoundError) and error.name == "triton"):
        error = error.__cause__ or error.__context__
    if error is not None and sys.stderr is not None:
        print(f"offroad: this program needs Triton. {_TRITON.get(sys.platform, _NO_TRITON)}", file=sys.stderr)
