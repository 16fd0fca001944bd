"""Reads a transformers checkpoint from a folder, or from the Hugging Face Hub."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

__all__ = ["state_dict_from_pretrained"]

_FILES = [
    f"{name}{index}" for name in ("pytorch_model.bin", "model.safetensors") for index in ("", ".index.json")
]


def _find(model_name: str | Path, file: str) -> Path | None:
    if Path(model_name).is_dir():
        return path if (path := Path(model_name, file)).is_file() else None
    hub = import_module("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(str(model_name), file))
    except hub.utils.EntryNotFoundError:
        return None


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return import_module("safetensors.torch").load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def state_dict_from_pretrained(
    model_name: str | Path, device: Any = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    first = next(filter(None, (_find(model_name, file) for file in _FILES)), None)
    if first is None:
        raise FileNotFoundError(f"{model_name} has none of {', '.join(_FILES)}")
    is_index = first.suffix == ".json"
    weights = {} if is_index else _read(first)
    for shard in sorted(set(json.loads(first.read_bytes())["weight_map"].values())) if is_index else ():
        if (path := _find(model_name, shard)) is None:
            raise FileNotFoundError(f"{model_name} lacks {shard}, which {first.name} lists")
        weights |= _read(path)
    return {name: tensor.to(dtype or tensor.dtype).to(device) for name, tensor in weights.items()}
