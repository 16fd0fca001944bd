"""Built code on disk, shared by all of a user's processes. It can be deleted at any time."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from offroad.probe import store

MOST_BYTES = 512 << 20
MOST_HEADERS = 2  # each is about as large as all the libraries may be, so they are counted apart
_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    return store.folder().with_name("kernels")


def _is_ours() -> bool:
    """Whoever can write there can run code as this user."""
    try:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        status = folder().stat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def find(key: str) -> Path | None:
    """Each file ends with its own digest, since loading a damaged library would end the process."""
    path = folder() / f"{key}.so"
    with suppress(OSError):
        data = path.read_bytes() if _is_ours() else b""
        if hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]:
            with suppress(OSError):
                path.touch()  # the least recently used go first
            return path
    return None


def read(key: str) -> bytes | None:
    with suppress(OSError):
        if path := find(key):
            return path.read_bytes()[:-_DIGEST_BYTES]
    return None


def header(key: str, precompile: Callable[[Path], None]) -> Path | None:
    """A precompiled header, which one process makes while the others wait. None if it cannot be kept."""
    from filelock import FileLock

    path = folder() / f"{key}.gch"
    if not _is_ours():
        return None
    with suppress(OSError), FileLock(folder() / "headers.lock"):
        if not path.exists():
            for _, _, old in _entries(".gch")[: 1 - MOST_HEADERS]:
                old.unlink(missing_ok=True)
            part = path.with_suffix(".part")
            try:
                precompile(part)
                part.replace(path)
            finally:
                part.unlink(missing_ok=True)
        os.utime(path)
        return path
    return None


def keep(key: str, library: bytes) -> Path | None:
    """None if there is nowhere to keep it."""
    if not _is_ours():
        return None
    try:
        _trim(MOST_BYTES - len(library) - _DIGEST_BYTES)
        with tempfile.NamedTemporaryFile(dir=folder(), suffix=".part", delete=False) as file:
            file.write(library + hashlib.sha256(library).digest())
        return Path(file.name).replace(folder() / f"{key}.so")
    except OSError:
        return None


def _entries(*suffixes: str) -> list[tuple[float, int, Path]]:
    found = []
    for path in (path for suffix in suffixes for path in folder().glob(f"*{suffix}")):
        with suppress(OSError):  # another process may remove it
            status = path.stat()
            if path.suffix != ".part" or status.st_mtime < time.time() - _ABANDONED_SECONDS:
                found.append((status.st_mtime, status.st_size, path))
    return sorted(found)


def _trim(most: int, *more_suffixes: str) -> int:
    entries = _entries(".so", ".part", *more_suffixes)
    total, removed = sum(size for _, size, _ in entries), 0
    for _, size, path in entries:
        if total > most:
            path.unlink(missing_ok=True)
            total, removed = total - size, removed + 1
    return removed


def usage() -> tuple[int, int]:
    """The number of files, and their bytes."""
    entries = _entries(".so", ".part", ".gch")
    return len(entries), sum(size for _, size, _ in entries)


def clear() -> int:
    return _trim(-1, ".gch")
