"""Finds a checkpoint's files, checks them, and reads them a tensor at a time. Nothing in them is run."""

import json
import os
import pickle
import re
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops import _pages
from offroad.ops._extents import reach
from offroad.speech.fish import config
from offroad.speech.fish.config import Shapes

DEFAULT = "fishaudio/s2-pro"

_INDEX, _SINGLE, _CODEC = "model.safetensors.index.json", "model.safetensors", "codec.pth"
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_AGAIN = "it may be cut short or damaged, so download it again"


def locate(model: str | os.PathLike[str]) -> Path:
    """A folder, or a download from the Hugging Face Hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if not isinstance(model, str) or folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise InputError(f"the model {str(model)!r} is neither a folder nor a hub name such as {DEFAULT}")
    try:
        # The config comes first, so that a wrong name does not fetch gigabytes.
        config.parse(_read_json(Path(huggingface_hub.hf_hub_download(model, "config.json"))))
        wanted = ["config.json", "tokenizer.json", _INDEX, _CODEC, "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
    except InputError:
        raise
    except Exception as error:  # the hub client passes on those of its HTTP library
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"the model {model!r} is not a folder, and fetching it from the Hugging Face Hub failed: {reason}"
        ) from error


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"the checkpoint in {path.parent} has no {path.name}")
    return path


def _read_json(path: Path) -> Any:
    try:
        return json.loads(_existing(path).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); {_AGAIN}") from error


def check_layout(what: str, found: Shapes, wanted: Shapes) -> None:
    for name, shape in wanted.items():
        if name not in found:
            raise InputError(f"{what} lacks the tensor {name}")
        if found[name] != shape:
            raise InputError(
                f"in {what}, {name} has shape {list(found[name])}, but should have {list(shape)}"
            )
    if extra := sorted(found.keys() - wanted.keys()):
        raise InputError(f"{what} has a tensor that the model has no place for, {extra[0]}")


class Rows:
    """A table that stays in its file, since few of its rows are ever used. Each is read once, and kept.

    The file is held open, so it may be deleted or have another moved into its place.
    """

    def __init__(
        self, path: Path, start: int, width: int, dtype: torch.dtype, check: Callable[[os.stat_result], None]
    ) -> None:
        self._file, self._start, self._dtype, self._check = os.open(path, os.O_RDONLY), start, dtype, check
        weakref.finalize(self, os.close, self._file)
        self._size = width * dtype.itemsize
        self._kept: dict[int, bytes] = {}

    def fetch(self, rows: Iterable[int]) -> None:
        new = set(rows) - self._kept.keys()
        if found := {row: os.pread(self._file, self._size, self._start + row * self._size) for row in new}:
            self._check(os.fstat(self._file))
            self._kept |= found

    def __getitem__(self, rows: Tensor) -> Tensor:
        self.fetch(numbers := rows.tolist())
        values = bytearray().join(self._kept[row] for row in numbers)
        return torch.frombuffer(values, dtype=self._dtype).view(len(numbers), -1)


class Mapped(dict[str, Tensor]):
    """Tensors in a mapped file. Once that is copied over, touching one ends the process, whereas `read` raises."""

    def __init__(
        self, tensors: dict[str, Tensor], address: int, fill: Callable[[Tensor, int], Tensor]
    ) -> None:
        super().__init__(tensors)
        self._address, self._fill = address, fill

    def read(self, name: str) -> Tensor:
        mapped = self[name]
        values = _pages.empty([reach(mapped.shape, mapped.stride())], mapped.dtype, mapped.device)
        return self._fill(values, mapped.data_ptr() - self._address).as_strided(mapped.shape, mapped.stride())


def _address_of(path: Path, storages: set[int]) -> int:
    """Where torch has mapped the file, given where it has each storage."""
    archive: Any = torch._C.PyTorchFileReader(str(path))
    offsets = {
        archive.get_record_offset(name) for name in archive.get_all_records() if name.startswith("data/")
    }
    address = min(storages, default=0) - min(offsets, default=0)
    if {each - address for each in storages} != offsets:
        raise ValueError("its records are not those of its tensors")
    return address


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = config.parse(_read_json(folder / "config.json"))
        self._files: dict[str, tuple[Path, dict[str, Any], int]] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        shapes: Shapes = {}
        for path in self._shards():
            self._check_unchanged(path)
            try:
                with safe_open(path, "pt") as checked, open(path, "rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    for name in checked.keys():  # noqa: SIM118
                        if (dtype := header[name]["dtype"]) not in _DTYPES:
                            raise InputError(f"in {path}, {name} has dtype {dtype}, not BF16, F16 or F32")
                        self._files[name] = path, header[name], file.tell()
                        shapes[name] = tuple(header[name]["shape"])
            except SafetensorError as error:
                raise InputError(f"{path} cannot be read ({error}); {_AGAIN}") from error
        check_layout(f"the checkpoint in {folder}", shapes, self.config.shapes())

    def _shards(self) -> list[Path]:
        if not (self.folder / _INDEX).exists():
            return [self.folder / _SINGLE]
        index = _read_json(self.folder / _INDEX)
        names = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(names, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in names.values()
        ):
            raise InputError(f"{self.folder / _INDEX} must have a weight_map that names files beside it")
        return [self.folder / name for name in sorted(set(names.values()))]

    def tensor(self, name: str) -> Tensor:
        """Read, not mapped: a process that maps a file ends with SIGBUS if the file is then copied over."""
        path, entry, start = self._files[name]
        tensor = _pages.empty(entry["shape"], _DTYPES[entry["dtype"]], torch.device("cpu"))
        return self._fill(path, tensor, start + entry["data_offsets"][0])

    def _fill(self, path: Path, tensor: Tensor, offset: int) -> Tensor:
        self._check_unchanged(path)
        with open(path, "rb") as file:
            file.seek(offset)
            file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        self._check_unchanged(path)
        return tensor

    def rows(self, name: str) -> Rows:
        path, entry, start = self._files[name]
        first, check = start + entry["data_offsets"][0], partial(self._check_unchanged, path)
        return Rows(_existing(path), first, entry["shape"][1], _DTYPES[entry["dtype"]], check)

    def _check_unchanged(self, path: Path, status: os.stat_result | None = None) -> None:
        """Parts of two checkpoints must not meet in one model."""
        status = status or _existing(path).stat()
        stamp = status.st_size, status.st_mtime_ns
        if self._stamps.setdefault(path, stamp) != stamp:
            raise InputError(f"{path} has changed since the model was loaded, so load the model again")

    def tokenizer(self) -> Tokenizer:
        path = _existing(self.folder / "tokenizer.json")
        try:
            return Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"{path} cannot be read ({error}); {_AGAIN}") from error

    def codec(self) -> Mapped:
        self._check_unchanged(path := self.folder / _CODEC)
        storages: set[int] = set()

        def note(storage: Any, _: str) -> Any:
            storages.add(storage.data_ptr())
            return storage

        try:
            state = torch.load(path, map_location=note, weights_only=True, mmap=True)
            address = _address_of(path, storages)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} holds more than tensors, and offroad runs no code from a checkpoint"
            ) from error
        except (RuntimeError, EOFError, OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read; {_AGAIN}") from error
        state = state.get("state_dict", state) if isinstance(state, dict) else None
        if not isinstance(state, dict):
            raise InputError(f"{path} is not a state dict")
        tensors = {str(name): value for name, value in state.items() if isinstance(value, Tensor)}
        prefix = "generator." * any(name.startswith("generator.") for name in tensors)
        own = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        return Mapped(own, address, partial(self._fill, path))
