"""The compiled module of apex's norms. Each function also returns its statistics, one for each row."""

from collections.abc import Sequence

from torch import Tensor

from offroad.shims._extension import statistics, training_only
from offroad.shims.apex._norm import normed

KERNELS = [
    f"{kind}forward{form}" for kind in ("", "rms_") for form in ("", "_affine", "_affine_mixed_dtypes")
]
__all__ = [*KERNELS, "backward", "backward_affine", "rms_backward", "rms_backward_affine"]  # noqa: PLE0604

Shape = Sequence[int]

backward = backward_affine = training_only("fused_layer_norm_cuda.backward")
rms_backward = rms_backward_affine = training_only("fused_layer_norm_cuda.rms_backward")


def _results(
    kind: str,
    x: Tensor,
    shape: Shape,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    mixed: bool = False,
) -> list[Tensor]:
    out, rows = normed(kind, x, shape, gamma, beta, eps, mixed), x.flatten(-len(shape))
    mean, scale = statistics(rows.reshape(-1, rows.shape[-1]), eps, kind == "layer")
    return [out, mean, scale] if kind == "layer" else [out, scale]


def forward(input: Tensor, normalized_shape: Shape, epsilon: float) -> list[Tensor]:
    return _results("layer", input, normalized_shape, None, None, epsilon)


def forward_affine(
    input: Tensor, normalized_shape: Shape, gamma: Tensor, beta: Tensor, epsilon: float
) -> list[Tensor]:
    return _results("layer", input, normalized_shape, gamma, beta, epsilon)


def forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Shape, gamma: Tensor, beta: Tensor, epsilon: float
) -> list[Tensor]:
    return _results("layer", input, normalized_shape, gamma, beta, epsilon, mixed=True)


def rms_forward(input: Tensor, normalized_shape: Shape, epsilon: float) -> list[Tensor]:
    return _results("rms", input, normalized_shape, None, None, epsilon)


def rms_forward_affine(input: Tensor, normalized_shape: Shape, gamma: Tensor, epsilon: float) -> list[Tensor]:
    return _results("rms", input, normalized_shape, gamma, None, epsilon)


def rms_forward_affine_mixed_dtypes(
    input: Tensor, normalized_shape: Shape, gamma: Tensor, epsilon: float
) -> list[Tensor]:
    return _results("rms", input, normalized_shape, gamma, None, epsilon, mixed=True)
