"""flash-linear-attention."""

from offroad.shims._common import version_getter

__all__ = ["__version__"]

__getattr__ = version_getter("fla-core")
