"""Two inner stages of upstream's chunked kernel. They import, so that a file that also uses the op can."""

from typing import Any, NoReturn

__all__ = ["prepare_wy_repr_bwd", "recompute_w_u_fwd"]


def recompute_w_u_fwd(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "offroad has none of the stages in fla's wy_fast; chunk_gated_delta_rule gives results and gradients"
    )


prepare_wy_repr_bwd = recompute_w_u_fwd
