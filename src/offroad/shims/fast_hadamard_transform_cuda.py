"""fast-hadamard-transform's compiled module."""

from offroad.shims.fast_hadamard_transform import fast_hadamard_transform_interface as interface

fast_hadamard_transform = interface.hadamard_transform
fast_hadamard_transform_12N = interface.hadamard_transform_12N
fast_hadamard_transform_20N = interface.hadamard_transform_20N
fast_hadamard_transform_28N = interface.hadamard_transform_28N
fast_hadamard_transform_40N = interface.hadamard_transform_40N

__all__ = KERNELS = [f"fast_{name}" for name in interface.KERNELS]
