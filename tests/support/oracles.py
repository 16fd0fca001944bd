"""The layers' maths written out in float64, with none of offroad's code. Host programs import it too."""

import importlib.util
import sys
import types

import torch
from torch.nn import functional


def close(got, want, tolerance=2e-5):
    """Within `tolerance` of the largest value wanted."""
    assert got.shape == want.shape, (got.shape, want.shape)
    error, size = (got.double() - want.double()).abs().max().item(), want.abs().max().item()
    assert size > 0 and error <= tolerance * size, f"off by {error} in {size}"


def randomise(module, gain=1.5):
    """Weights under which attention is far from uniform, and no branch is zero."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=gain * parameter[0].numel() ** -0.5)
            elif not name.endswith(("A_log", "dt_bias")):
                parameter.add_(0.2 * torch.randn_like(parameter))
    return module.eval()


def empty_package(name):
    """Lets a program's modules be imported without an `__init__` that needs its heavy dependencies."""
    package = types.ModuleType(name)
    package.__path__ = list(importlib.util.find_spec(name).submodule_search_locations)
    sys.modules[name] = package


def calls(op):
    import offroad

    return sum(row["count"] for row in offroad.report()["calls"] if row["op"] == op)


def visible(queries, keys, corner="bottom right", window=None):
    back = torch.arange(queries)[:, None] + (keys - queries) * (corner == "bottom right") - torch.arange(keys)
    return (back >= 0) & (back < (window or queries + keys))


def attend(q, k, v, keep=None, bias=0, scale=None):
    """On (..., tokens, heads, dim). A query that keeps no key gives zeros."""
    k, v = (x.double().repeat_interleave(q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.double(), k) * (scale or q.shape[-1] ** -0.5) + bias
    weights = (scores if keep is None else scores.masked_fill(~keep, -torch.inf)).softmax(-1).nan_to_num()
    return torch.einsum("...hqk,...khd->...qhd", weights, v)


def rotate(x, dim, base=10000.0, interleaved=False, stretch=1):
    x = x.double()
    angles = (
        torch.arange(x.shape[-3])[:, None, None] / stretch * base ** -(torch.arange(0, dim, 2).double() / dim)
    )
    first, second = (
        (slice(0, dim, 2), slice(1, dim, 2)) if interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )
    turned, out = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles), x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def linear(layer, x):
    return functional.linear(
        x.double(), layer.weight.double(), None if layer.bias is None else layer.bias.double()
    )


def layer_norm(norm, x):
    return functional.layer_norm(x.double(), x.shape[-1:], norm.weight.double(), norm.bias.double(), norm.eps)


def rms(x, weight=1, eps=1e-5):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def mha(layer, x, heads, x_kv=None, keep=None, bias=0, **rotary):
    if x_kv is None:
        q, kv = linear(layer.Wqkv, x).tensor_split([x.shape[-1]], -1)
    else:
        q, kv = linear(layer.Wq, x), linear(layer.Wkv, x_kv)
    q, k, v = (part.unflatten(-1, (-1, x.shape[-1] // heads)) for part in (q, *kv.chunk(2, -1)))
    if rotary:
        q, k = rotate(q, **rotary), rotate(k, **rotary)
    return linear(layer.out_proj, attend(q, k, v, keep, bias).flatten(-2))


def recurrence(q, k, v, decay, beta=None):
    """One sequence, (tokens, heads, dim). The log `decay` is by key channel. Without beta, nothing is erased."""
    q, k, v, decay = (x.double() for x in (q, k, v, decay))
    state, rows = q.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for t in range(len(q)):
        state = state * decay[t, ..., None].exp()
        value = v[t] if beta is None else beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, ..., None] * value[:, None]
        rows.append(torch.einsum("hk,hkv->hv", q[t], state) * q.shape[-1] ** -0.5)
    return torch.stack(rows), state


def unit(x):
    return x.double() * (x.double().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def gated_deltanet(layer, x):
    """One sequence, (tokens, dim), through a layer with the default options."""

    def convolved(name, heads):
        weight = getattr(layer, f"{name}_conv1d").weight.double()
        padded = functional.pad(linear(getattr(layer, f"{name}_proj"), x).T, (weight.shape[-1] - 1, 0))
        y = functional.silu(functional.conv1d(padded, weight, groups=len(weight))).T.unflatten(
            -1, (heads, -1)
        )
        return y.repeat_interleave(layer.num_v_heads // heads, 1)

    q, k, v = (
        convolved("q", layer.num_heads),
        convolved("k", layer.num_heads),
        convolved("v", layer.num_v_heads),
    )
    decay = -layer.A_log.double().exp() * functional.softplus(linear(layer.a_proj, x) + layer.dt_bias)
    out, _ = recurrence(unit(q), unit(k), v, decay[..., None], linear(layer.b_proj, x).sigmoid())
    gated = rms(out, layer.o_norm.weight).flatten(-2) * functional.silu(linear(layer.g_proj, x))
    return linear(layer.o_proj, gated)
