"""RWKV's token shift."""

from offroad.shims.fla.modules.token_shift.naive import naive_token_shift as token_shift_ref
from offroad.shims.fla.modules.token_shift.ops import TokenShift, token_shift

__all__ = ["TokenShift", "token_shift", "token_shift_ref"]
