"""Makes Hugging Face's `kernels` package give offroad's for the Hub kernels that it has, with no download."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from offroad.base import devices, options, patching, report
from offroad.base.patching import Patch
from offroad.catalog import installed, stand_ins

Function = Callable[..., Any]


def _is_ours(repo_id: object) -> bool:
    """Not where the user has a build, or where the Hub has one that is faster."""
    local = (entry.partition("=")[0] for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
    if not isinstance(repo_id, str) or repo_id not in stand_ins.HUB_KERNELS or repo_id in local:
        return False
    if options.backend is not None:
        return True
    if options.device != "auto":
        return not devices.row(options.device).has_vendor_kernels
    from offroad.redirect import target

    return not any(
        devices.row(kind).has_vendor_kernels and target.is_available(kind) for kind in devices.ACCELERATORS
    )


def _answering(name: str, original: Function) -> Function:
    signature = patching.signature_of(original)

    @functools.wraps(original)
    def answer(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not _is_ours(given["repo_id"]):
            return original(*args, **kwargs)
        from offroad.shims import _hub

        if why := _hub.lack(given["repo_id"], given.get("revision"), given.get("version")):
            report.event(f"{given['repo_id']} (other form)", "skipped", why, report.ATTENTION)
            return original(*args, **kwargs)
        return getattr(_hub, name)(**given)

    return answer


def apply(name: str, late: bool) -> None:
    file = getattr(sys.modules[name], "__file__", None)
    if not file or not installed.is_distributed(name, os.path.dirname(os.path.dirname(file))):
        return  # a project's own
    for function in ("get_kernel", "has_kernel"):
        reason = "the Hub's FlashAttention, conv and Mamba kernels are offroad's"
        row = Patch(
            name, function, functools.partial(_answering, function), reason, ("repo_id",), optional=True
        )
        patching.apply(row, rebind=True)  # its own layers have copied the names
