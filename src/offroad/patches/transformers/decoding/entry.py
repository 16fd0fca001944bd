"""The ways into `generate`, and what a recording needs of transformers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from offroad.base import options
from offroad.base.errors import Skip
from offroad.base.patching import Patch, applying
from offroad.patches.transformers.decoding import current

Function = Callable[..., Any]


def _is_recording() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and not torch.compiler.is_compiling() and current.is_recording


def _require_new_caches() -> None:
    if int(sys.modules["transformers"].__version__.partition(".")[0]) < 5:
        raise Skip("it needs the caches of transformers 5")


def _sample(original: Function) -> Function:
    _require_new_caches()

    @functools.wraps(original)
    def sample(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        decoder = None
        if options.fast_linear and input_ids.is_cpu and (config := kwargs.get("generation_config")):
            from offroad.patches.transformers.decoding.decoder import decoder_for

            decoder = decoder_for(self, config, input_ids.shape[1], sys._getframe(1))
        outer, current.decoder = current.decoder, decoder
        try:
            return original(self, input_ids, *args, **kwargs)
        finally:
            current.decoder = outer
            if decoder is not None:
                decoder.stop()

    return sample


def _criteria(original: Function) -> Function:
    @functools.wraps(original)
    def is_compiled(self: Any, *args: Any, **kwargs: Any) -> bool:
        if original(self, *args, **kwargs):
            current.decoder = None
            return True
        return _own_decoder(self) is not None

    return is_compiled


def _compiled_call(original: Function) -> Function:
    @functools.wraps(original)
    def get_compiled_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _own_decoder(self) or original(self, *args, **kwargs)

    return get_compiled_call


def _own_decoder(model: Any) -> Any:
    decoder = None if sys.modules["torch"].compiler.is_compiling() else current.decoder
    return decoder if decoder is not None and decoder.model is model else None


def _prepare(original: Function) -> Function:
    _require_new_caches()

    @functools.wraps(original)
    def prepare_inputs_for_generation(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and (decoder := _own_decoder(self)):
            return decoder.prepare(original, *args, kwargs)
        return original(self, *args, **kwargs)

    return prepare_inputs_for_generation


def _update(original: Function) -> Function:
    _require_new_caches()

    @functools.wraps(original)
    def update_model_kwargs(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and kwargs.keys() <= {"is_encoder_decoder"} and (decoder := _own_decoder(self)):
            return decoder.update(original, *args, **kwargs)
        return original(self, *args, **kwargs)

    return update_model_kwargs


def _capturing(original: Function) -> Function:
    """While a graph is captured, transformers avoids reading values on the host."""

    @functools.wraps(original)
    def is_capturing() -> bool:
        return _is_recording() or original()

    return is_capturing


def _flash(original: Function) -> Function:
    """FlashAttention would cut the padding out of the cache, which gives each step other shapes."""

    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if not _is_recording():
            return original(*args, **kwargs)
        from offroad.patches.transformers.decoding.recording import flash_attention

        return flash_attention(*args, **kwargs)

    return forward


_GENERATION = "transformers.generation.utils"
_REASON = "decode steps are recorded and replayed; --no-speedups turns this off"


def _row(module: str, attribute: str, replace: Callable[[Function], Function]) -> Patch:
    return Patch(module, attribute, replace, _REASON, optional=True)


_ROWS = [
    _row(_GENERATION, "GenerationMixin._sample", _sample),
    _row(_GENERATION, "GenerationMixin._valid_auto_compile_criteria", _criteria),
    _row(_GENERATION, "GenerationMixin.prepare_inputs_for_generation", _prepare),
    _row(_GENERATION, "GenerationMixin._update_model_kwargs_for_generation", _update),
    _row("transformers.modeling_utils", "PreTrainedModel.get_compiled_call", _compiled_call),
    _row("transformers.utils.import_utils", "is_cuda_stream_capturing", _capturing),
    _row("transformers.integrations.flash_attention", "_flash_attention_forward", _flash),
]

apply = applying(lambda module: [row for row in _ROWS if row.module == module])
