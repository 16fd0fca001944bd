"""The parameters that FlashInfer 0.7 added. With them known, a real 0.7 gets offroad's kernels too."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from offroad.shims._common import refuse

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# These choose among kernels for one result.
_TUNING = ("backend", "enable_pdl", "is_deterministic")
_REFUSED = (
    *("batch_invariant", "top_k_max", "temperature", "return_logprob", "return_kept_logprob"),
    *("out", "out_dtype", "logprob_out", "kept_logprob_out"),
)
KEYWORDS = (*_TUNING, *_REFUSED)


def later_keywords(function: FunctionT) -> FunctionT:
    added = [name for name in KEYWORDS if name not in inspect.signature(function).parameters]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        refuse(**{name: value for name, value in kwargs.items() if name in added and name in _REFUSED})
        return function(*args, **{name: value for name, value in kwargs.items() if name not in added})

    return cast(FunctionT, call)
