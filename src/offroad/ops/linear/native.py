"""The CPU kernel, from csrc/linear. It checks its own arguments."""

from offroad.ops._extension import Kernel

kernel = Kernel("linear")
