"""Checkpoints that were saved on CUDA, or are loaded to it."""

import sys
from typing import Any

import torch

from offroad.redirect import callsites, copies, narrowing, sides, target, transfers
from offroad.redirect.swaps import Function, Swaps

REASON = "torch.load and torch.jit.load"

_BEFORE_CUDA = 19  # torch's own deserializer has priority 20


def _restore(storage: Any, location: str) -> Any:
    device = sides.translate(location)
    if device is location:
        return None
    return _arrived(torch.serialization.default_restore_location(storage, str(device)), device)


def _restoring(original: Function) -> Function:
    """Marks what stays on the CPU. A checkpoint that was saved from it as a device says "cpu" too."""

    def _get_restore_location(map_location: Any) -> Function:
        restore, side = original(map_location), sides.named_by(map_location)
        side = sides.EITHER if side is None else transfers.arrival(map_location, side)

        def restore_location(storage: Any, location: str) -> Any:
            restored = restore(storage, location)
            if isinstance(restored, torch.UntypedStorage):
                narrowing.note_restored(storage, restored)
            is_new = isinstance(restored, torch.UntypedStorage) and not sides.is_marked(restored)
            # A mapped file is the host's, so that a library can put it on "cpu" without a copy.
            if (
                is_new
                and restored.device.type == "cpu"
                and (side is sides.DEVICE or not copies.is_mapped(restored))
            ):
                sides.mark_storage(restored, side)
            return restored

        return restore_location

    return _get_restore_location


def _arrived(storage: Any, device: torch.device) -> Any:
    if device is sides.DEVICE:
        sides.mark_storage(storage, device)
    return storage


def _storage_cuda(original: Function) -> Function:
    """For `map_location=lambda storage, _: storage.cuda()`."""

    def cuda(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
        if not target.claim():
            return original(self, device, non_blocking)
        there = sides.standing_for(target.device_at(target.index_of(device)))
        moved = self.to(device=there, non_blocking=non_blocking)
        if moved is self and sides.of_storage(self) is not sides.DEVICE:
            moved = self.clone()
        return _arrived(moved, there)

    return cuda


def _storage_cpu(original: Function) -> Function:
    def cpu(self: Any) -> Any:
        if not sides.apart or self.device != sides.HOST or sides.of_storage(self) is sides.HOST:
            return original(self)
        sides.mark_storage(moved := self.clone(), sides.HOST)
        return moved

    return cpu


def _jit_load(original: Function) -> Function:
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        asked = sides.translate(map_location)
        module = callsites.call(sys._getframe().f_back, original, (f, asked, *args), kwargs)
        side = sides.named_by(asked)
        side = sides.EITHER if side is None else transfers.arrival(asked, side)
        for tensor in (*module.parameters(), *module.buffers()):
            sides.mark(tensor, side)
        return module

    return load


def _map_location(original: Function) -> Function:
    return lambda map_location=None: original(target.translate(map_location))


def patch(swaps: Swaps) -> None:
    registry = torch.serialization._package_registry
    entry = (_BEFORE_CUDA, lambda storage: None, _restore)
    registry.insert(sum(priority <= _BEFORE_CUDA for priority, *_ in registry), entry)
    swaps.on_undo(lambda: registry.remove(entry))
    swaps.wrap(torch.serialization, "_get_restore_location", _restoring)
    swaps.wrap(torch.storage._StorageBase, "cuda", _storage_cuda)
    swaps.wrap(torch.storage._StorageBase, "cpu", _storage_cpu)
    swaps.wrap(torch.jit, "load", _jit_load)
    swaps.wrap(torch.jit._serialization, "validate_map_location", _map_location)
