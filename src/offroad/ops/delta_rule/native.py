"""The CPU kernel, from csrc/delta_rule. It checks its own arguments."""

from offroad.ops._extension import Kernel

kernel = Kernel("delta_rule")
