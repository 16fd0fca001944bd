"""Oracles for Mamba programs, written out in float64 with none of offroad's code."""

import sys
from types import ModuleType

import torch
import torch.nn.functional as F


def scan(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False):
    """`selective_scan_fn` for B and C of (batch, size, tokens)."""
    assert u.dtype == torch.float64 and not return_last_state
    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    h, outputs = 0, []
    for t in range(u.shape[2]):
        h = (delta[..., t, None] * A).exp() * h + (delta * u)[..., t, None] * B[:, None, :, t]
        outputs.append((h * C[:, None, :, t]).sum(2))
    y = torch.stack(outputs, 2) + (0 if D is None else D[:, None] * u)
    return y if z is None else y * F.silu(z)


def convolve(x, conv):
    """Causal, with SiLU, on (batch, tokens, dim)."""
    return F.silu(conv(x.mT)[..., : x.shape[1]]).mT


def heads_scan(xBC, dt, A_log, D, dt_bias, size):
    """Mamba-2's scan with one group, as Mamba's with each head's numbers repeated."""
    x, B, C = xBC.mT.split([xBC.shape[2] - 2 * size, size, size], 1)
    dt, A_log, D, dt_bias = (y.repeat_interleave(x.shape[1] // len(D), -1) for y in (dt, A_log, D, dt_bias))
    return scan(x, dt.mT, -A_log.exp()[:, None], B, C, D, None, dt_bias, True).mT


def gated_norm(y, z, weight):
    return F.rms_norm(y * F.silu(z), weight.shape, weight, 1e-5)


def mamba(layer, u):
    x, z = layer.in_proj(u).chunk(2, 2)
    x = convolve(x, layer.conv1d)
    dt, B, C = layer.x_proj(x).split([layer.dt_rank, layer.d_state, layer.d_state], 2)
    y = scan(x.mT, layer.dt_proj(dt).mT, -layer.A_log.exp(), B.mT, C.mT, layer.D, z.mT, None, True)
    return layer.out_proj(y.mT)


def mamba2(layer, u):
    z, xBC, dt = layer.in_proj(u).split([layer.d_ssm, layer.conv1d.in_channels, layer.nheads], 2)
    y = heads_scan(convolve(xBC, layer.conv1d), dt, layer.A_log, layer.D, layer.dt_bias, layer.d_state)
    return layer.out_proj(gated_norm(y, z, layer.norm.weight))


def language_model(model, ids, mixer):
    """Logits of a model with RMS norms and no MLPs."""

    def norm(module, x):
        return F.rms_norm(x, module.weight.shape, module.weight, 1e-5)

    x = model.backbone.embedding(ids)
    for block in model.backbone.layers:
        x = x + mixer(block.mixer, norm(block.norm, x))
    return model.lm_head(norm(model.backbone.norm_f, x))


def scrambled(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return module.eval()


def check(got, want):
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=1e-4)


def empty_package(name, *folders, **names):
    """Skips an `__init__` that imports heavy packages, or takes the place of such a package."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(names, __path__=list(map(str, folders)))
