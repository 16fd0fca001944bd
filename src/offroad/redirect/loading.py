"""Checkpoints that were saved on CUDA, or are loaded to it."""

import functools
from types import ModuleType
from typing import Any

import torch

from offroad.redirect import target
from offroad.redirect.swaps import Function, Swaps

REASON = "torch.load and torch.jit.load"

_BEFORE_CUDA = 19  # torch's own deserializer has priority 20


def _restore(storage: Any, location: str) -> Any:
    device = target.translate(location)
    return None if device is location else torch.serialization.default_restore_location(storage, str(device))


def _storage_cuda(original: Function) -> Function:
    """For `map_location=lambda storage, _: storage.cuda()`."""

    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        if not target.claim():
            return original(self, device, non_blocking)
        return self.to(device=target.device_at(target.index_of(device)), non_blocking=non_blocking)

    return cuda


def _map_location(original: Function) -> Function:
    return lambda map_location=None: original(target.translate(map_location))


def patch(swaps: Swaps) -> None:
    registry = torch.serialization._package_registry
    entry = (_BEFORE_CUDA, lambda storage: None, _restore)
    registry.insert(sum(priority <= _BEFORE_CUDA for priority, *_ in registry), entry)
    swaps.on_undo(lambda: registry.remove(entry))
    swaps.wrap(torch.storage._StorageBase, "cuda", _storage_cuda)
    swaps.wrap(torch.jit._serialization, "validate_map_location", _map_location)


def _name(device: Any) -> Any:
    translated = target.translate(device)
    return device if translated is device else str(translated)


def patch_device_map(swaps: Swaps, module: ModuleType) -> None:
    """transformers sizes a CUDA allocator for a map that names one, so the map itself must change."""
    model = module.PreTrainedModel
    original = model.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        asked = kwargs.get("device_map")
        if isinstance(asked, dict):
            kwargs["device_map"] = {part: _name(device) for part, device in asked.items()}
        elif asked is not None:
            kwargs["device_map"] = _name(asked)
        return original(cls, *args, **kwargs)

    swaps.set(model, "from_pretrained", classmethod(from_pretrained))
