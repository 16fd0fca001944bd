"""A recorded step sees a cache with spare room, and masks that were made for it. This finds where that matters.

Such a step may agree with the eager one at first, and part from it only as the context grows.
"""

import sys
from collections.abc import Iterable
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin, cache_utils

from offroad.base import patching
from offroad.patches.transformers.decoding import mirror
from offroad.speedups.steps.trace import Unfit, found
from offroad.speedups.steps.watch import Watch

_REPLACED_METHODS = ("update", "get_seq_length", "get_mask_sizes")  # by the mirror's
_BETWEEN_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_WINDOWED_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_OVERLAYS = {"and_mask_function", "or_mask_function"}


def is_transformers(function: Any) -> bool:
    """By its globals, since `functools.wraps` gives a function another's module."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("transformers.")


def may_show_cache(model: Any, caller: FrameType) -> bool:
    """Whether the program could get hold of the cache that `generate` has made, before the first decode step."""
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    has_hooks = any(hooks) or any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    return has_hooks or caller.f_globals.get("__name__") != GenerationMixin.__module__


def may_read_cache(model: Any, cache: Any) -> bool:
    """Between two steps. Keeping a small model's cache up to date takes a twentieth of its step."""

    def function(name: str) -> Any:
        return getattr(method := getattr(model, name, None), "__func__", method)

    names = [
        name for name, x in vars(GenerationMixin).items() if type(x) is FunctionType and name != "generate"
    ]
    is_plain = all(function(name) is getattr(GenerationMixin, name) for name in _BETWEEN_STEPS) and all(
        is_transformers(patching.original_of(function(name))) for name in (*names, "get_compiled_call")
    )
    return not is_plain or model.is_remote_code() or getattr(cache, "_is_user_defined", False)


def check_methods(cache: Any) -> None:
    for layer in mirror.layers(cache):
        for name in _REPLACED_METHODS if isinstance(layer, cache_utils.DynamicLayer) else ():
            if not is_transformers(getattr(layer, name)):
                raise Unfit(f"the program has replaced its cache's {name}")


def check_windows(model: Any, cache: Any) -> None:
    """A replay's masks follow the config. The eager step follows the cache, and the masks that the model makes."""
    listed = cache_utils.DynamicCache(config=model.config).layers
    for layer, usual in zip(mirror.layers(cache), listed, strict=False):
        window = getattr(layer, "sliding_window", None)
        if window != getattr(usual, "sliding_window", None) and (window or not _masks_windows(model)):
            raise Unfit("its cache and its config differ on the sliding window")


def _masks_windows(model: Any) -> bool:
    files = (sys.modules.get(name) for name in {type(module).__module__ for module in model.modules()})
    return any(hasattr(file, name) for file in files for name in _WINDOWED_MASKS)


class OwnCode(TorchFunctionMode):
    """Keeps the program's code from the masks and the keys, unless it lists its own model as fit for them."""

    def __init__(self, model: Any, watch: Watch, capacity: int, masks: Any) -> None:
        self._trusted, self._capacity = watch.trusted, capacity
        self._masks = list(found([masks], Tensor))
        self._fit = {
            kind.__module__ for kind in type(model).__mro__ if vars(kind).get("_can_compile_fullgraph")
        }
        self.fault: str | None = None
        files = {getattr(sys.modules.get(name), "__file__", None) for name in self._fit}
        for code in watch.own_code:
            # transformers ignores these when it is given a finished mask.
            if code.co_filename not in files and not _OVERLAYS.isdisjoint(found(code.co_consts, str)):
                self.fault = f"{code.co_qualname} makes an attention mask of its own"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = sys._getframe(1)
        name = str(caller.f_globals.get("__name__"))
        is_own = name.partition(".")[0] not in self._trusted and name not in self._fit
        if is_own and self._has_spare_room(found((args, kwargs), Tensor)):
            self.fault = f"{caller.f_code.co_qualname} uses the attention mask or the cached keys itself"
        return func(*args, **(kwargs or {}))

    def _has_spare_room(self, tensors: Iterable[Tensor]) -> bool:
        return any(
            (x.dim() == 4 and x.shape[2] == self._capacity) or any(x is mask for mask in self._masks)
            for x in tensors
        )
