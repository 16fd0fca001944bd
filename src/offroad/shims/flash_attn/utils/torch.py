"""The autocast decorators that copies of FlashAttention's wrappers import."""

from functools import partial

from torch import amp

__all__ = ["custom_bwd", "custom_fwd"]

custom_fwd = partial(amp.custom_fwd, device_type="cuda")
custom_bwd = partial(amp.custom_bwd, device_type="cuda")
