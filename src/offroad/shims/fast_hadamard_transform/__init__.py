"""fast-hadamard-transform."""

from offroad.shims._common import version_getter
from offroad.shims.fast_hadamard_transform import fast_hadamard_transform_interface
from offroad.shims.fast_hadamard_transform.fast_hadamard_transform_interface import hadamard_transform

__all__ = ["__version__", "fast_hadamard_transform_interface", "hadamard_transform"]
KERNELS = ["hadamard_transform"]

__getattr__ = version_getter("fast-hadamard-transform")
