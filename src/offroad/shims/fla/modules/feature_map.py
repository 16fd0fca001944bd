"""The maps that linear attention applies to its queries and keys."""

import math

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims.fla.modules.activations.ops import fast_gelu_impl, sqrelu
from offroad.shims.fla.modules.norm.layernorm import layer_norm

__all__ = [
    "DPFPFeatureMap",
    "GELUFeatureMap",
    "HadamardFeatureMap",
    "HedgehogFeatureMap",
    "LearnableOuterProductFeatureMap",
    "LearnablePolySketchNonNegativeFeatureMap",
    "ReLUFeatureMap",
    "RebasedFeatureMap",
    "SigmoidFeatureMap",
    "SquaredReLUFeatureMap",
    "SwishFeatureMap",
    "T2RFeatureMap",
    "TaylorFeatureMap",
    "flatten_diag_outer_product",
    "flatten_diag_outer_product_off1",
    "is_power_of_2",
]


def _upper_products(x: Tensor, y: Tensor, diagonal: int) -> Tensor:
    rows, columns = torch.triu_indices(x.shape[-1], x.shape[-1], diagonal, device="cpu").to(x.device)
    return x[..., rows] * y[..., columns]


def flatten_diag_outer_product(x: Tensor, y: Tensor) -> Tensor:
    return _upper_products(x, y, 0)


def flatten_diag_outer_product_off1(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """What lies above the diagonal, and the diagonal."""
    return _upper_products(x, y, 1), x * y


def is_power_of_2(n: int) -> bool:
    return n > 0 and n.bit_count() == 1


class HedgehogFeatureMap(nn.Module):
    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.layer = nn.Linear(head_dim, head_dim)
        self.init_weights_()

    def init_weights_(self) -> None:
        nn.init.eye_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        doubled = self.layer(x) * 2
        return torch.cat([doubled, -doubled], -1).softmax(-1)


class T2RFeatureMap(nn.Module):
    def __init__(self, head_dim: int, dot_dim: int | None = None, bias: bool = False) -> None:
        super().__init__()
        self.head_dim, self.dot_dim, self.bias = head_dim, dot_dim or head_dim, bias
        self.layer = nn.Linear(head_dim, self.dot_dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).relu()


class DPFPFeatureMap(nn.Module):
    def __init__(self, head_dim: int, nu: int = 4) -> None:
        super().__init__()
        self.nu = nu

    def forward(self, x: Tensor) -> Tensor:
        both = torch.cat([x.relu(), (-x).relu()], -1)
        return torch.cat([both * both.roll(shift + 1, -1) for shift in range(self.nu)], -1)


class HadamardFeatureMap(nn.Module):
    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.layer1, self.layer2 = (nn.Linear(head_dim, head_dim) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return self.layer1(x) * self.layer2(x)


class LearnableOuterProductFeatureMap(nn.Module):
    def __init__(self, head_dim: int, feature_dim: int) -> None:
        super().__init__()
        self.layer1, self.layer2 = (nn.Linear(head_dim, feature_dim, bias=False) for _ in range(2))
        self.normalizer = feature_dim**-0.5

    def forward(self, x: Tensor) -> Tensor:
        return _upper_products(self.layer1(x), self.layer2(x), 0)


class LearnablePolySketchNonNegativeFeatureMap(nn.Module):
    def __init__(self, head_dim: int, sketch_size: int | None = None, degree: int = 2) -> None:
        super().__init__()
        if degree < 2 or not is_power_of_2(degree):
            raise InputError(f"degree must be 2, 4, 8 or a higher power of 2, not {degree}")
        self.head_dim, self.sketch_size, self.degree = head_dim, sketch_size or head_dim, degree
        self.gamma, self.beta = nn.Parameter(torch.ones(head_dim)), nn.Parameter(torch.zeros(head_dim))
        inputs = [head_dim] + [self.sketch_size] * (degree.bit_length() - 3)
        self.sketches1, self.sketches2 = (
            nn.ModuleList(nn.Linear(size, self.sketch_size, bias=False) for size in inputs) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = layer_norm(x, self.gamma, self.beta)
        for first, second in zip(self.sketches1, self.sketches2, strict=True):
            x = first(x) * second(x) * self.head_dim**-0.5
        return _upper_products(x, x, 0)


class TaylorFeatureMap(nn.Module):
    """Two results' dot product is 1 + s + s * s / 2, where s is the scaled one of the inputs."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.head_dim**-0.25
        return torch.cat([torch.ones_like(x[..., :1]), x, x * x / math.sqrt(2), _upper_products(x, x, 1)], -1)


class RebasedFeatureMap(nn.Module):
    def __init__(
        self, head_dim: int, use_gamma: bool = True, use_beta: bool = True, normalize: bool = True
    ) -> None:
        super().__init__()
        self.head_dim, self.use_gamma, self.use_beta, self.normalize = (
            head_dim,
            use_gamma,
            use_beta,
            normalize,
        )
        self.gamma = nn.Parameter(torch.ones(head_dim)) if use_gamma else None
        self.beta = nn.Parameter(torch.zeros(head_dim)) if use_beta else None

    def forward(self, x: Tensor, flatten: bool = True) -> Tensor:
        if self.normalize:
            x = layer_norm(x, self.gamma, self.beta)
        elif self.gamma is None:
            raise RuntimeError("this map needs use_gamma or normalize")
        else:
            x = x * self.gamma + (0 if self.beta is None else self.beta)
        if not flatten:
            return x
        return torch.cat([x * x, _upper_products(x, x, 1) * math.sqrt(2)], -1) * self.head_dim**-0.5


class ReLUFeatureMap(nn.ReLU):
    pass


class SwishFeatureMap(nn.SiLU):
    pass


class SigmoidFeatureMap(nn.Sigmoid):
    pass


class SquaredReLUFeatureMap(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return sqrelu(x)


class GELUFeatureMap(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return fast_gelu_impl(x)
