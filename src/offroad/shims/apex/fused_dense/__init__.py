"""apex's dense layers."""

from offroad.shims.apex.fused_dense import fused_dense
from offroad.shims.apex.fused_dense.fused_dense import *  # noqa: F403

__all__ = ["fused_dense", *fused_dense.__all__]  # noqa: PLE0604
