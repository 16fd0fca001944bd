"""The CPU kernel, from csrc/snake_conv. It checks its own arguments."""

from offroad.ops._extension import Kernel

kernel = Kernel("snake_conv")
