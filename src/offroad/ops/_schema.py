"""What the annotations of an op's call tuple say about its fields."""

from collections.abc import Collection
from functools import cache

import torch
from torch import Tensor

_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    torch.dtype | None: "ScalarType?",
}


@cache
def tensor_fields(call_type: type) -> dict[str, bool]:
    """The fields that hold tensors, each with whether it may be None."""
    fields = call_type.__annotations__.items()
    return {name: kind is not Tensor for name, kind in fields if _TYPES[kind].startswith("Tensor")}


def parameters(call_type: type, written: Collection[str] = ()) -> str:
    """The fields as the parameters of a torch.library schema."""
    declared = []
    for name, kind in call_type.__annotations__.items():
        spelled = _TYPES[kind].replace("Tensor", f"Tensor({name}!)") if name in written else _TYPES[kind]
        declared.append(f"{spelled} {name}")
    return ", ".join(declared)
