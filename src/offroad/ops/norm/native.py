"""The CPU kernel, from csrc/norm. It checks its own arguments."""

from offroad.ops._extension import Kernel

kernel = Kernel("norm")
