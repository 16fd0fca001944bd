"""Where `fla.models.cache_utils` was before fla 0.6."""

from offroad.shims.fla.models.cache_utils import Cache, FLACache

__all__ = ["Cache", "FLACache"]
