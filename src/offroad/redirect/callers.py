"""Tells the hosted program from the packages that must see the machine as it is."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

# These choose among devices themselves, so a CUDA that is not there would only mislead them.
_TRUTHFUL = sys.stdlib_module_names | {
    *("offroad", "torch", "functorch", "torchgen", "torchvision", "torchaudio", "torchao"),
    *("torch_npu", "torch_xla", "intel_extension_for_pytorch", "triton", "onnxruntime", "numba", "cupy"),
    *("transformers", "diffusers", "accelerate", "peft", "kernels", "safetensors", "bitsandbytes"),
    *("vllm", "vllm_ascend", "vllm_omni", "sglang", "ray", "deepspeed", "lightning", "pytorch_lightning"),
    *("pip", "setuptools"),
}


def package(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    if name == "__main__":  # as in `python -m vllm...`
        name = getattr(frame.f_globals.get("__spec__"), "name", name)
    return str(name).partition(".")[0]


def is_program(module: str) -> bool:
    return module.partition(".")[0] not in _TRUTHFUL


def program_is_calling() -> bool:
    """Whether the caller of the function that asks this is the hosted program."""
    caller = sys._getframe(1).f_back
    return caller is not None and is_program(package(caller))


def outside_torch() -> FrameType | None:
    """The nearest frame that is neither torch's nor the redirect's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        package(frame) in ("torch", "safetensors", "contextlib", "functools")
        or frame.f_globals.get("__package__") == __package__
    ):
        frame = frame.f_back
    return frame
