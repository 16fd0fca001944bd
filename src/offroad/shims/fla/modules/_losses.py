"""fla's cross-entropy losses. Their other arguments shape the backward pass, and have no effect on the loss."""

from typing import Any

from torch import Tensor, nn

from offroad.shims import _cross_entropy
from offroad.shims._common import refuse


def _capped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    """Logits that are soft-capped once they are multiplied by `scale`."""
    return logits if cap is None else (logits.float() * (scale / cap)).tanh() * (cap / scale)


def cross_entropy_loss(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    logit_softcapping: float | None = None,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    return _cross_entropy.cross_entropy_loss(
        _capped(logits, logit_scale, logit_softcapping), target, None, label_smoothing, logit_scale,
        lse_square_scale, ignore_index, inplace_backward, process_group,
    )  # fmt: skip


class FusedCrossEntropyLoss(_cross_entropy.CrossEntropyLoss):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        logit_softcapping: float | None = None,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__(
            ignore_index, reduction, label_smoothing, logit_scale, lse_square_scale, inplace_backward,
            process_group, return_z_loss,
        )  # fmt: skip
        self.logit_softcapping = logit_softcapping

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        return super().forward(
            _capped(input, self.logit_scale, self.logit_softcapping), target, precomputed_lse
        )


class FusedLinearCrossEntropyLoss(nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        logit_softcapping: float | None = None,
        num_chunks: int = 8,
        reduction: str = "mean",
        use_l2warp: bool = False,
        l2_penalty_factor: float = 1e-4,
        accumulate_grad_in_fp32: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        refuse(use_l2warp=bool(use_l2warp))
        self.ignore_index = ignore_index
        self.loss = FusedCrossEntropyLoss(
            ignore_index,
            reduction,
            label_smoothing,
            logit_scale,
            0.0,
            logit_softcapping,
            False,
            process_group,
        )

    def forward(self, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.loss(nn.functional.linear(x.flatten(0, -2), weight, bias), target.flatten())


def fused_linear_cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """The other arguments are the layer's."""
    return FusedLinearCrossEntropyLoss(*args, **kwargs)(x, target, weight, bias)
