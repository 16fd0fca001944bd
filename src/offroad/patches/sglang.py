"""Turns SGLang's CPU engine on and keeps it on loopback, and keeps SGLang off the FlashInfer stand-in."""

import functools
import inspect
import os
import socket
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import torch

from offroad.base import devices, ledger, options
from offroad.base.patching import Patch, applying
from offroad.catalog import installed
from offroad.redirect import target

_SWITCH, _INTERFACE = "SGLANG_USE_CPU_ENGINE", "GLOO_SOCKET_IFNAME"


def _choosing_the_cpu(original: Callable[[], bool]) -> Callable[[], bool]:
    """SGLang asks this once it has found no plug-in for a device. The rest of it then reads the variable."""

    @functools.wraps(original)
    def is_cpu_available() -> bool:
        if _SWITCH not in os.environ and _cpu_is_the_device():
            _export(_SWITCH, "1", "SGLang uses its CPU engine")
        return original()

    return is_cpu_available


def _export(variable: str, value: str, reason: str) -> None:
    def undo() -> None:
        os.environ.pop(variable, None)

    os.environ[variable] = value
    ledger.record(f"sglang.{variable}", "applied", reason, undo)


def _cpu_is_the_device() -> bool:
    if options.device != "auto":
        return options.device == "cpu"
    return not any(target.is_available(kind) for kind in (*devices.DEVICES, "hpu") if kind != "cpu")


def _loopback_address(init_method: str | None) -> tuple[str, int] | None:
    """Where the ranks meet, if that is on loopback."""
    address = urlsplit(init_method or "")
    if address.scheme == "env":
        host, port = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT") or 0)
    else:
        host, port = address.hostname, address.port or 0
    if not port or host not in ("127.0.0.1", "localhost", "::1"):
        return None
    return "::1" if host == "::1" else "127.0.0.1", port


def _store_at(host: str, port: int) -> object:
    """The store that torch makes next shares this one's server, and keeps it alive."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _on_loopback(original: Callable[..., None]) -> Callable[..., None]:
    """Told to meet at 127.0.0.1, torch's store still listens on every interface, and gloo on the host's address."""

    @functools.wraps(original)
    def init_distributed_environment(*args: Any, **kwargs: Any) -> None:
        call, store = inspect.signature(original).bind(*args, **kwargs), None
        call.apply_defaults()
        is_starting = os.environ.get(_SWITCH) == "1" and not torch.distributed.is_initialized()
        if is_starting and (address := _loopback_address(call.arguments["distributed_init_method"])):
            if _INTERFACE not in os.environ:
                _export(_INTERFACE, "lo0" if sys.platform == "darwin" else "lo", "gloo stays on loopback")
            rank = call.arguments["rank"]
            is_first = (int(os.environ.get("RANK", "-1")) if rank == -1 else rank) == 0
            # Under torchrun the store is its agent's.
            if is_first and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                store = _store_at(*address)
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
