"""Whether fla's kernels take their launch settings from a cache. offroad's have none to keep."""

from enum import Enum

__all__ = ["FLA_CACHE_MODE", "FlaCacheMode"]


class FlaCacheMode(Enum):
    DISABLED, STRICT, FUZZY = "disabled", "strict", "fuzzy"
    FULL, DEFAULT, ALWAYS = "full", "default", "always"

    def uses_default_config(self) -> bool:
        return self.name in ("FULL", "DEFAULT", "ALWAYS")


FLA_CACHE_MODE = FlaCacheMode.DISABLED
