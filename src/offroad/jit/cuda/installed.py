"""What the files that `setups.py` writes call. They outlive offroad's upgrades, so `load` keeps its signature."""

import base64
import itertools
import sys
import traceback
import zlib
from types import FrameType

from offroad.base import ledger


def load(name: str, *, made_for: str, is_optional: bool, refusal: str, packed: str) -> None:
    """Puts the extension in the place of the module that calls this."""
    from offroad.jit.cuda import build, choices, loading
    from offroad.jit.cuda.features import Refusal
    from offroad.redirect import target

    if not ledger.is_applied("redirect") or target.kind() != "cpu":
        raise ImportError(
            f"offroad built {name} for the CPU: use `offroad run --device cpu`, or build it again for a GPU",
            name=name,
        )
    if made_for != build.made_for():
        raise ImportError(
            f"offroad built {name} for {made_for}, and this is {build.made_for()}: install it again"
        )
    # Without offroad there would be no such module, so a program that can do without it has done so until now.
    if (is_optional or refusal) and choices.has_own_path(
        _importers(), ("ImportError", "ModuleNotFoundError")
    ):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    try:
        if refusal:
            raise Refusal(refusal)
        module = loading.as_module(name, zlib.decompress(base64.b64decode(packed)))
    except Refusal as why:
        module = loading.refusing(name, why)
    module.__file__ = sys.modules[name].__file__
    sys.modules[name] = module


def _importers() -> list[FrameType]:
    """The frame that imports it, and those that are importing that one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2).f_back))
    own = [frame for frame in frames if "importlib" not in frame.f_code.co_filename]
    return own[: len(list(itertools.takewhile(lambda frame: frame.f_code.co_name == "<module>", own))) + 1]
