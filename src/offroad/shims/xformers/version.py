"""The version of xformers that is played."""

from offroad.shims._common import version_getter

__all__ = ["__version__"]  # noqa: F822

__getattr__ = version_getter("xformers")
