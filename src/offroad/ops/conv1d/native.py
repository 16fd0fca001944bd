"""The CPU kernel, from csrc/conv1d. It checks its own arguments."""

from offroad.ops._extension import Kernel

kernel = Kernel("conv1d")
