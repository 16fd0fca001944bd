"""apex's group norm."""

from offroad.shims.apex.contrib.group_norm import group_norm
from offroad.shims.apex.contrib.group_norm.group_norm import GroupNorm

__all__ = ["GroupNorm", "group_norm"]
