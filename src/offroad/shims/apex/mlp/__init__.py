"""apex's stack of dense layers."""

from offroad.shims.apex.mlp import mlp
from offroad.shims.apex.mlp.mlp import MLP, MlpFunction, mlp_function

__all__ = ["MLP", "MlpFunction", "mlp", "mlp_function"]
