"""The operators that a package adds to `torch.ops`.

Each is defined when it is first looked up, and only if nothing else has defined it by then. A second
definition is an error, and from C++ it aborts the process: xformers bundles FlashAttention 3's operators.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch._library import custom_ops

from offroad.base import ledger


class Operator(NamedTuple):
    function: Callable[..., Any]  # it is given every argument, by position
    schema: str = ""  # without the name; by default it is read from the function's annotations
    writes: tuple[str, ...] = ()  # for a schema that is read


class Operators:
    def __init__(self, **by_namespace: dict[str, Operator]) -> None:
        self.by_namespace = by_namespace

    def offer(self) -> None:
        for namespace, operators in self.by_namespace.items():
            if not ledger.is_applied(f"torch.ops.{namespace}"):
                _offer(namespace, operators)


def _offer(namespace: str, operators: dict[str, Operator]) -> None:
    libraries: dict[str, torch.library.Library] = {}

    def define_on_demand(name: str) -> NoReturn:
        # Library.define looks for the name that it is about to define.
        is_wanted = name in operators and sys._getframe(1).f_code is not torch.library.Library.define.__code__
        if is_wanted and not torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"):
            libraries[f"{namespace}::{name}"] = _define(namespace, name, operators[name])
        raise AttributeError(name)  # torch's own look-up comes next

    # A namespace is a module, so a `__getattr__` in its dictionary is asked before its class's.
    restore = ledger.swap(getattr(torch.ops, namespace), "__getattr__", define_on_demand)

    def undo() -> None:
        restore()
        for name, library in libraries.items():
            if custom_ops.OPDEF_TO_LIB.get(name) is library:
                custom_ops.OPDEF_TO_LIB.pop(name)._destroy()

    ledger.record(
        f"torch.ops.{namespace}", "applied", "offroad supplies the operators that are missing", undo
    )


def _define(namespace: str, name: str, operator: Operator) -> torch.library.Library:
    schema = operator.schema or torch.library.infer_schema(operator.function, mutates_args=operator.writes)
    arguments = torch._C.parse_schema(name + schema).arguments

    def kernel(*args: Any, **kwargs: Any) -> Any:
        rest = (kwargs.get(each.name, each.default_value) for each in arguments[len(args) :])
        return operator.function(*args, *rest)

    # A program's own copy of the wrapper may then replace it, as one `custom_op` replaces another.
    library = custom_ops.get_library_allowing_overwrite(namespace, name)
    library.define(name + schema)
    # Tracers and autograd look through such a kernel, and find offroad's op.
    library.impl(name, kernel, "CompositeImplicitAutograd")
    return library
