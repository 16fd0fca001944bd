"""Top-k and top-p without a sort of the whole vocabulary, which can take longer than a small model's step."""

import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from offroad.base import options, report
from offroad.base.patching import Patch, applying

_MODULE = "transformers.generation.logits_process"
_REASON = "it gives the same scores sooner on the CPU; --no-speedups turns this off"

Function = Callable[..., Any]


def _top_k(sampling: Any, warper: Any, scores: Any) -> Any:
    return sampling.top_k(scores, warper.top_k) if type(warper.top_k) is int else None


def _top_p(sampling: Any, warper: Any, scores: Any) -> Any:
    is_plain = type(warper.top_p) is float and type(warper.min_tokens_to_keep) is int
    return sampling.top_p(scores, warper.top_p, warper.min_tokens_to_keep) if is_plain else None


def _row(name: str, shortcut: Function, setting: str, values: tuple[Any, ...]) -> Patch:
    def replace(original: Function) -> Function:
        # transformers has imported torch by now, but offroad's kernels load with the first call.
        from offroad.ops._modes import in_transform, is_watched

        @functools.cache
        def agrees(sampling: Any) -> bool:
            """With this transformers, and with the order in which this build of torch leaves equal scores."""
            torch = sys.modules["torch"]
            generator, shape = torch.Generator("cpu").manual_seed(0), (4, sampling.LEAST_WIDTH)
            scores = torch.randint(64, shape, generator=generator, device="cpu").float() / 8
            fixed = {"filter_value": -math.inf, "min_tokens_to_keep": 3}
            warpers = (SimpleNamespace(**fixed, **{setting: value}) for value in values)
            pairs = ((shortcut(sampling, each, scores), original(each, None, scores)) for each in warpers)
            try:
                return all(ours is not None and ours.equal(theirs) for ours, theirs in pairs)
            except AttributeError:  # it has a setting that is not known here
                return False

        @functools.wraps(original)
        def call(self: Any, input_ids: Any, scores: Any) -> Any:
            is_plain = type(scores) is sys.modules["torch"].Tensor and not is_watched() and not in_transform()
            rules_out = type(fill := getattr(self, "filter_value", None)) is float and fill == -math.inf
            if is_plain and rules_out and scores.is_cpu and not scores.is_nested and options.fast_linear:
                from offroad.speedups import sampling

                is_fit = sampling.is_vocabulary(scores) and agrees(sampling)
                if is_fit and (kept := shortcut(sampling, self, scores)) is not None:
                    report.count((setting, "native", "cpu"))
                    return kept
            return original(self, input_ids, scores)

        return call

    return Patch(_MODULE, f"{name}.__call__", replace, _REASON, ("input_ids", "scores"), optional=True)


_ROWS = [
    _row("TopKLogitsWarper", _top_k, "top_k", (1, 100)),
    _row("TopPLogitsWarper", _top_p, "top_p", (0.0, 0.5, 0.9)),
]

apply = applying(lambda module: _ROWS)
