"""Reads a checkpoint from a folder, or from the Hugging Face Hub."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

__all__ = ["load_config_hf", "load_state_dict_hf"]

CONFIG_NAME, WEIGHTS_NAME = "config.json", "pytorch_model.bin"


def _find(model_name: str | Path, file: str) -> Path:
    if Path(model_name).is_dir():
        return Path(model_name, file)
    try:
        hub = import_module("huggingface_hub")
    except ImportError as error:
        raise FileNotFoundError(
            f"{model_name} is not a folder, and fetching it needs the huggingface_hub package"
        ) from error
    return Path(hub.hf_hub_download(str(model_name), file))


def load_config_hf(model_name: str | Path) -> dict[str, Any]:
    return json.loads(_find(model_name, CONFIG_NAME).read_bytes())


def load_state_dict_hf(
    model_name: str | Path, device: Any = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """As upstream's does, it keeps the stored dtypes, and leaves on the CPU what is yet to be cast."""
    target = device if device is not None and dtype in (None, torch.float32) else "cpu"
    return torch.load(_find(model_name, WEIGHTS_NAME), map_location=target, weights_only=True)
