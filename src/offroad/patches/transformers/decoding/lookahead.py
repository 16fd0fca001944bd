"""The positions and masks of the steps to come, made many at a time.

Between two steps `generate` extends and slices them, with code that the weights have pushed out of the CPU's cache.
That takes a twentieth of a small model's step.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

_STEPS = 64
_GROWING = ("position_ids", "attention_mask")


def is_regular(prepared: dict[str, Any], sequences: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether a step's only tensors are the last token, its position and the mask, as `generate` holds them."""
    others = (value for name, value in prepared.items() if name not in ("input_ids", "cache", *_GROWING))
    positions, tokens = prepared.get("position_ids"), prepared.get("input_ids")
    return (
        all(value is None or type(value) in (bool, int, float, str) for value in others)
        and prepared.get("attention_mask") is arguments.get("attention_mask")
        and type(positions) is type(tokens) is type(arguments.get("position_ids")) is Tensor
        and not positions.is_floating_point()
        and positions.equal(arguments["position_ids"][..., -1:])
        and tokens.equal(sequences[:, -1:])
    )


class Lookahead:
    position: Tensor  # of the next step, once it has advanced

    def __init__(self) -> None:
        self._arguments: dict[str, Any] = {}  # that `generate` holds
        self._given: dict[str, Tensor] = {}
        self._coming = deque[tuple[dict[str, Tensor], Tensor]]()

    def advance(self, arguments: dict[str, Any], extend: Callable[[int], dict[str, Any]]) -> bool:
        """Does what `extend(1)` would to the arguments. False, with nothing changed, if it cannot."""
        if not self._coming and not self._fill(arguments, extend):
            return False
        self._given, self.position = self._coming.popleft()
        self._arguments = arguments
        arguments.update(self._given)
        return True

    def _fill(self, arguments: dict[str, Any], extend: Callable[[int], dict[str, Any]]) -> bool:
        near, far = extend(1), extend(_STEPS)
        grown = [name for name in far if far[name] is not arguments.get(name)]
        if "position_ids" not in grown or not set(grown) <= set(_GROWING):
            return False
        steps = [
            {name: far[name][..., : arguments[name].shape[-1] + count] for name in grown}
            for count in range(1, _STEPS + 1)
        ]
        if not all(near[name].equal(steps[0][name]) and far[name].equal(steps[-1][name]) for name in grown):
            return False
        if "attention_mask" in grown and not far["attention_mask"][:, -_STEPS:].all():
            return False
        self._coming += zip(steps, far["position_ids"][..., -_STEPS:].split(1, -1), strict=True)
        return True

    def has_given(self, arguments: dict[str, Any]) -> bool:
        return bool(self._given) and all(arguments.get(name) is view for name, view in self._given.items())

    def hand_over(self, arguments: dict[str, Any]) -> None:
        """Gives these and `generate` tensors of their own. An eager step may write them, or need them contiguous."""
        for name, view in self._given.items():
            if arguments.get(name) is view:
                arguments[name] = self._arguments[name] = view.clone()
