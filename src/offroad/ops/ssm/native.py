"""The CPU kernel, from csrc/ssm. It checks its own arguments."""

from offroad.ops._extension import Kernel

kernel = Kernel("ssm")
