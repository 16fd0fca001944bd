"""The CPU kernel, from csrc/attention. It checks its own arguments, which Python does too slowly."""

from offroad.ops._extension import Kernel

kernel = Kernel("attention")
