"""One call of the preparing step, and its rules. csrc/delta_rule/prepare.cpp holds the same ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS, Checks


class Call(NamedTuple):
    qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    key_heads: int
    dim_k: int
    dim_v: int
    beta_scale: float = 1.0
    l2norm: bool = True
    g_exp: bool = False
    names: str = ""

    def split(self) -> tuple[Tensor, ...]:
        """Views of q, k and v, as (tokens, heads, dim)."""
        keys, values = (self.key_heads, self.dim_k), (self.A_log.shape[0], self.dim_v)
        shapes = (keys, keys, values)
        parts = self.qkv.split([heads * dim for heads, dim in shapes], 1)
        return tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))


def empty_results(call: Call) -> tuple[Tensor, ...]:
    gates = (call.qkv.new_empty(call.a.shape, dtype=torch.float32) for _ in range(2))
    return *(call.qkv.new_empty(part.shape) for part in call.split()), *gates


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    for field in ("qkv", "a", "b", "A_log", "dt_bias"):
        check.dtype(field, FLOATS)
    for field in ("key_heads", "dim_k", "dim_v"):
        check.that(getattr(call, field) > 0, f"{{{field}}} must be above 0")
    check.shape("A_log", ["heads"])
    heads = call.A_log.shape[0]
    check.that(heads > 0, "{A_log} is empty")
    check.shape("dt_bias", [heads])
    check.shape("qkv", ["tokens", 2 * call.key_heads * call.dim_k + heads * call.dim_v])
    for field in ("a", "b"):
        check.shape(field, [call.qkv.shape[0], heads])
    check.that(math.isfinite(call.beta_scale), "{beta_scale} must be finite")
