"""xformers."""

from offroad.shims._common import version_getter
from offroad.shims.xformers import ops, version

__all__ = ["__version__", "ops", "version"]

__getattr__ = version_getter("xformers")
