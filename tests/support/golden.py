"""Runs a golden case: a call of an upstream function with the results of upstream's own code."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

import offroad

ROOT = Path(__file__).parents[1] / "golden"


def cases(family):
    return sorted((ROOT / family).glob("*.safetensors"))


def load(path, device="cpu"):
    """The metadata, the stored tensors, and the call's keyword arguments."""
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), file.get_tensors()
    arguments, strides = json.loads(metadata["kwargs"]), json.loads(metadata.get("strides", "{}"))
    for key, tensor in tensors.items():
        if key.startswith("in."):
            name = key.removeprefix("in.")
            layout = strides.get(name, tensor.stride())
            arguments[name] = torch.empty_strided(
                tensor.shape, layout, dtype=tensor.dtype, device=device
            ).copy_(tensor)
    return metadata, tensors, arguments


def _call_method(metadata, tensors, arguments, device, find):
    """Build the module, load its weights strictly, and call it without gradients."""
    name, _, method = metadata["call"].rpartition(".")
    module = find(name)(**json.loads(metadata["init"]))
    module.load_state_dict(
        {k.removeprefix("state."): v for k, v in tensors.items() if k.startswith("state.")}
    )
    with torch.no_grad():
        return getattr(module.to(device).eval(), method)(**arguments)


def check(path, device="cpu", find=offroad.resolve):
    metadata, tensors, arguments = load(path, device)
    if path.stem.startswith("module_"):
        results = _call_method(metadata, tensors, arguments, device, find)
    else:
        results = find(metadata["call"])(**arguments)
    results = results if isinstance(results, tuple | list) else (results,)
    assert any(key.startswith(("out.", "after.")) for key in tensors)
    for key, want in tensors.items():
        kind, _, name = key.partition(".")
        if kind in ("mask", "state", "after_rng") or (kind == "in" and f"after.{name}" in tensors):
            continue
        got = (results[int(name)] if kind == "out" else arguments[name]).cpu()
        assert (got.shape, got.dtype) == (want.shape, want.dtype), key
        got, want = got.double(), want.double()
        if kind == "in":
            assert torch.allclose(got, want, rtol=0, atol=0, equal_nan=True), f"{name} was modified"
            continue
        close = (got - want).abs() <= float(metadata["atol"]) + float(metadata["rtol"]) * want.abs()
        assert (close | ~tensors.get(f"mask.{key}", torch.tensor(True))).all(), f"{path.stem}: {key}"
