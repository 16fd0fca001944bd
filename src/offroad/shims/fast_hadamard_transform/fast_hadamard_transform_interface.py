"""Hadamard transforms of the last axis. Upstream's classes are autograd Functions; these have torch's gradients."""

import torch
from torch import Tensor

from offroad.shims.fast_hadamard_transform._transform import transform

KERNELS = ["hadamard_transform", *(f"hadamard_transform_{base}N" for base in (12, 20, 28, 40))]
__all__ = [
    "HadamardTransform12NFn",
    "HadamardTransform20NFn",
    "HadamardTransform28NFn",
    "HadamardTransform40NFn",
    "HadamardTransformFn",
    "hadamard_transform",
    "hadamard_transform_12N",
    "hadamard_transform_20N",
    "hadamard_transform_28N",
    "hadamard_transform_40N",
    "hadamard_transform_ref",
]


def hadamard_transform(x: Tensor, scale: float = 1.0) -> Tensor:
    return transform(x, scale)


def hadamard_transform_12N(x: Tensor, scale: float = 1.0) -> Tensor:
    return transform(x, scale, 12)


def hadamard_transform_20N(x: Tensor, scale: float = 1.0) -> Tensor:
    return transform(x, scale, 20)


def hadamard_transform_28N(x: Tensor, scale: float = 1.0) -> Tensor:
    return transform(x, scale, 28)


def hadamard_transform_40N(x: Tensor, scale: float = 1.0) -> Tensor:
    return transform(x, scale, 40)


def hadamard_transform_ref(x: Tensor, scale: float = 1.0) -> Tensor:
    """One product with the whole matrix, in x's own precision."""
    size, whole = x.shape[-1], x.new_ones(1, 1)
    while len(whole) < size:
        whole = torch.cat([torch.cat([whole, whole], 1), torch.cat([whole, -whole], 1)])
    return x @ whole[:size, :size] * scale


class HadamardTransformFn:
    apply = staticmethod(hadamard_transform)


class HadamardTransform12NFn:
    apply = staticmethod(hadamard_transform_12N)


class HadamardTransform20NFn:
    apply = staticmethod(hadamard_transform_20N)


class HadamardTransform28NFn:
    apply = staticmethod(hadamard_transform_28N)


class HadamardTransform40NFn:
    apply = staticmethod(hadamard_transform_40N)
