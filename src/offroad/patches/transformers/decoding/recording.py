"""One recorded decode step of one model, with the tensors that feed it."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from transformers import masking_utils
from transformers.utils import ModelOutput

from offroad.patches.transformers.decoding import current, fitness, mirror
from offroad.speedups.steps import recorder
from offroad.speedups.steps.attention import masked_attention
from offroad.speedups.steps.program import Program
from offroad.speedups.steps.trace import PLAIN, Node, Unfit, View, found
from offroad.speedups.steps.watch import Watch

aten = torch.ops.aten

# Beyond this, reading a cache's spare room costs more than a replay saves.
_MOST_READ_WHOLE = 512
# RMS error over RMS signal. Two orders of summation differ this much by the end of a deep model.
_TOLERANCES = {torch.bfloat16: 0.08, torch.float16: 0.015}
_TOLERANCE = 1e-4


def precision() -> tuple[Any, ...]:
    cast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return cast, torch.is_autocast_enabled("cuda"), torch.get_default_dtype()


class Inputs:
    """A step's keyword arguments, parted into the cache, the padding mask and the rest."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        self.mask_name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
        rest = dict(given)
        self.cache, self.mask = rest.pop("cache", None), rest.pop(self.mask_name, None)
        self.leaves, self.structure = tree_flatten(rest)
        tokens = given.get("decoder_input_ids" if model.config.is_encoder_decoder else "input_ids")
        self.batch, self.count = (
            tokens.shape[:2] if isinstance(tokens, Tensor) and tokens.dim() > 1 else (0, 0)
        )
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        forms = [(type(x), x.shape, x.dtype, x.is_cpu) if isinstance(x, Tensor) else x for x in self.leaves]
        self.form = forms, self.structure, precision()

    def check(self, model: Any) -> None:
        for leaf in self.leaves:
            if not (
                leaf is None or type(leaf) in (bool, int, float, str) or (type(leaf) in PLAIN and leaf.is_cpu)
            ):
                raise Unfit(f"it is given a {type(leaf).__name__}")
        length = mirror.length(self.cache)
        if self.mask is not None:
            if (
                type(self.mask) is not Tensor
                or self.mask.dim() != 2
                or length not in (None, self.mask.shape[1] - 1)
            ):
                raise Unfit("its attention mask is not one flag for each token")
            if _uses_flash(model) and (self.mask.bool().int().diff() < 0).any():
                raise Unfit("its attention mask has padding after a token")
        if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is not model.dtype:
            raise Unfit("autocast would round a copy of its weights at each step")


def _uses_flash(model: Any) -> bool:
    return "flash" in str(model.config.get_text_config(decoder=True)._attn_implementation)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    dropout: float = 0.0,
    softmax_scale: float | None = None,
    sliding_window: Any = None,
    softcap: float | None = None,
    target_dtype: torch.dtype | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """In place of transformers' own, in a recording. One query sees no later key, so causality is the mask's."""
    if dropout or q.shape[1] != 1 or mask is None or mask.dim() != 4 or type(sliding_window or 0) is not int:
        raise Unfit("it calls FlashAttention in a way that is not known")
    if target_dtype is not None and q.dtype is torch.float32:
        q, k, v = (x.to(target_dtype) for x in (q, k, v))
    return masked_attention(q, k, v, mask, softmax_scale, softcap or 0.0, (sliding_window or 0) - 1, s_aux)


def _masks(model: Any, inputs: dict[str, Any], padding: Tensor) -> Any:
    """As `generate` makes them for a static cache."""
    config = model.config
    if _uses_flash(model):
        config = copy.deepcopy(config)
        config._attn_implementation = "sdpa"
    create = getattr(model, "create_masks_for_generate", masking_utils.create_masks_for_generate)
    return create(
        config=config,
        inputs_embeds=torch.empty((len(padding), 1, 0), dtype=model.dtype, device="cpu"),
        attention_mask=padding,
        cache=inputs["cache"],
        position_ids=inputs.get("decoder_position_ids" if config.is_encoder_decoder else "position_ids"),
        is_first_iteration=False,
        **{name: inputs.get(name) for name in ("block_sequence_ids", "token_type_ids", "mm_token_type_ids")},
    )


def _reads_whole(node: Node, reserved: set[int]) -> bool:
    if not any(id(x.memory.storage) in reserved for x in found(node.args, View)):
        return False
    if node.op is aten.scaled_dot_product_attention.default:
        return not any(mask is not None and mask.dtype is torch.bool for mask in node.args[3:4])
    return node.op not in (aten.index_copy_.default, masked_attention)


class Recording:
    def __init__(self, model: Any, inputs: Inputs, capacity: int, watch: Watch) -> None:
        """It records a blank first token, so that a value read behind the recorder's back fails the check."""
        self.watch = watch
        fitness.check_windows(model, inputs.cache)
        with torch.inference_mode(False), torch.no_grad():
            self.mirror = mirror.Mirror(inputs.cache, capacity)
            leaves = [torch.zeros_like(x) if isinstance(x, Tensor) else x for x in inputs.leaves]
            self._tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            self._padding = torch.ones((inputs.batch, capacity), dtype=torch.bool, device="cpu")
        self._given = given = tree_unflatten(leaves, inputs.structure) | {"cache": self.mirror.cache}

        def forward() -> Any:
            masks = _masks(model, given, self._padding) if self.mirror.reserved else None
            if not (watch.own_code and self.mirror.reserved):
                return model(**given, **{inputs.mask_name: masks})
            with fitness.OwnCode(model, watch, capacity, masks) as guard:
                returned = model(**given, **{inputs.mask_name: masks})
            if guard.fault:
                raise Unfit(guard.fault)
            return returned

        def step() -> Any:
            returned = forward()
            self.mirror.end_step()
            return returned

        before, current.is_recording = self.mirror.contents(), True
        try:
            returned, nodes = recorder.record(step, self.mirror.writable)
        finally:
            current.is_recording = False
        if self.mirror.contents() != before or watch.has_changed():
            raise Unfit("the step changes attributes of the model or its cache")
        reserved = {id(tensor.untyped_storage()) for tensor in self.mirror.reserved}
        if capacity > _MOST_READ_WHOLE and any(_reads_whole(node, reserved) for node in nodes):
            raise Unfit("its attention would read all the room that is reserved for a long cache")
        self._returned = dict(returned)
        if self._returned.pop("cache", None) is not self.mirror.cache:
            raise Unfit("it does not return the cache that it is given")
        if not isinstance(returned, ModelOutput):
            raise Unfit(f"it returns a {type(returned).__name__}")
        self._blank = type(returned)(**self._returned, cache=self.mirror.cache)
        self.program = Program(nodes)
        watch.finish(self.program.outside)

    def fits(self, length: int) -> bool:
        return not self.mirror.reserved or length < self.mirror.capacity

    def run(self, inputs: Inputs) -> Any:
        for ours, theirs in zip(self._tensors, inputs.tensors, strict=True):
            ours.copy_(theirs)
        if self.mirror.reserved:
            self._padding.fill_(True)
            if inputs.mask is not None:
                self._padding.narrow(1, 0, self.mirror.length + 1).copy_(inputs.mask)
        return self._replay(inputs.cache)

    def run_on(self, token: Tensor, position: Tensor, cache: Any) -> Any:
        """A step that differs from the one before by an unmasked token alone."""
        self._given["input_ids"].copy_(token)
        self._given["position_ids"].copy_(position)
        return self._replay(cache)

    def _replay(self, cache: Any) -> Any:
        self.program.run()
        self.mirror.advance()
        fields = {name: _handed_out(name, value) for name, value in self._returned.items()}
        return _filled(self._blank, fields | {"cache": cache})


def _handed_out(name: str, value: Any) -> Any:
    """`generate` lets go of the logits before the next step, and then a lazy copy has cost nothing."""
    if name == "logits" and type(value) is Tensor and value.untyped_storage().resizable():
        return value._lazy_clone()
    return tree_map_only(Tensor, Tensor.clone, value)


def _filled(blank: Any, fields: dict[str, Any]) -> Any:
    """A model's output like `blank`. Its own constructor takes a fiftieth of a small model's step."""
    output = OrderedDict.__new__(type(blank))
    vars(output).update(vars(blank), **fields)
    for name in blank:
        OrderedDict.__setitem__(output, name, fields[name])
    return output


def results(returned: Any) -> list[Any]:
    """All that a step gave, or wrote to its cache."""
    fields = dict(returned)
    cache = fields.pop("cache")
    return [list(fields), *tree_leaves(fields), *mirror.newest(cache)]


def agree(got: list[Any], want: list[Any], dtype: torch.dtype) -> bool:
    return len(got) == len(want) and all(_agree(a, b, dtype) for a, b in zip(got, want, strict=True))


def _agree(got: Any, want: Any, dtype: torch.dtype) -> bool:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        return type(got) is type(want) and got == want
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.is_floating_point():
        return torch.equal(got, want)
    # A logit that is ruled out may be the dtype's lowest number.
    is_ordinary = want.abs() < torch.finfo(want.dtype).max
    a, b = (x.float().where(is_ordinary, 0) for x in (got, want))
    tolerance = max(_TOLERANCES.get(each, _TOLERANCE) for each in (dtype, want.dtype))
    return bool((a - b).norm() <= tolerance * b.norm()) and torch.equal(got[~is_ordinary], want[~is_ordinary])
