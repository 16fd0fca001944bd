"""Turns SGLang's CPU engine on and keeps it on loopback, and keeps SGLang off the FlashInfer stand-in."""

import functools
import inspect
import os
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import torch

from offroad.base import devices, ledger, options
from offroad.base.patching import Patch, applying
from offroad.catalog import installed
from offroad.redirect import target

_SWITCH = "SGLANG_USE_CPU_ENGINE"


def _choosing_the_cpu(original: Callable[[], bool]) -> Callable[[], bool]:
    """SGLang asks this once it has found no plug-in for a device. The rest of it then reads the variable."""

    @functools.wraps(original)
    def is_cpu_available() -> bool:
        if _SWITCH not in os.environ and _cpu_is_the_device():
            os.environ[_SWITCH] = "1"
            ledger.record(f"sglang.{_SWITCH}", "applied", "SGLang uses its CPU engine", _switch_off)
        return original()

    return is_cpu_available


def _switch_off() -> None:
    os.environ.pop(_SWITCH, None)


def _cpu_is_the_device() -> bool:
    if options.device != "auto":
        return options.device == "cpu"
    return not any(target.is_available(kind) for kind in (*devices.DEVICES, "hpu") if kind != "cpu")


def _on_loopback(original: Callable[..., None]) -> Callable[..., None]:
    """Told to meet at 127.0.0.1, torch's store still listens on every interface, and gloo on the host's address."""

    @functools.wraps(original)
    def init_distributed_environment(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        address, store = urlsplit(given.get("distributed_init_method", "")), None
        if os.environ.get(_SWITCH) == "1" and address.port and address.hostname in ("127.0.0.1", "localhost"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            if given.get("rank") == 0:
                # The store that torch makes next shares this one's server, and keeps it alive.
                listener = socket.create_server(("127.0.0.1", address.port)).detach()
                store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
                    "127.0.0.1", address.port, is_master=True, multi_tenant=True, master_listen_fd=listener
                )
        original(*args, **kwargs)
        del store

    return init_distributed_environment


def _only_the_vendors(original: Callable[[], bool]) -> Callable[[], bool]:
    """SGLang would import many more of FlashInfer's names than the stand-in has, and leave its own kernels."""
    uncached = inspect.unwrap(original)

    @functools.cache  # as the original is, and callers may clear it
    @functools.wraps(uncached)
    def is_flashinfer_available() -> bool:
        return installed.is_real("flashinfer") and uncached()

    return is_flashinfer_available


def rows(module: str) -> list[Patch]:
    if module.endswith("platforms"):
        return [
            Patch(module, "_is_cpu_available", _choosing_the_cpu, "the CPU needs no variable", optional=True)
        ]
    if module.endswith("parallel_state"):
        reason, parameters = "the CPU engine stays on loopback", ("rank", "distributed_init_method")
        return [Patch(module, "init_distributed_environment", _on_loopback, reason, parameters)]
    return [Patch(module, "is_flashinfer_available", _only_the_vendors, "the stand-in does not count")]


apply = applying(rows)
