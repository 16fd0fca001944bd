"""xformers."""

from offroad.shims._common import version_getter
from offroad.shims.xformers import ops

__all__ = ["__version__", "ops"]

__getattr__ = version_getter("xformers")
