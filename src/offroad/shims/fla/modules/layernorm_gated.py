"""Where `fla.modules.norm.layernorm_gated` was before fla 0.6."""

from offroad.shims.fla.modules.norm.layernorm_gated import LayerNormFn, RMSNormGated, layernorm_fn, rmsnorm_fn

__all__ = ["LayerNormFn", "RMSNormGated", "layernorm_fn", "rmsnorm_fn"]
KERNELS = ["LayerNormFn.apply", "layernorm_fn", "rmsnorm_fn"]
