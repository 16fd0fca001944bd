"""Ops as torch.library operators, for torch.compile and other tracers, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.ops._modes import needing_gradients
from offroad.ops._schema import parameters

_library = torch.library.Library("offroad", "FRAGMENT")


def _define(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + signature)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"offroad::{name}", fake, lib=_library)
    return getattr(torch.ops.offroad, name).default


def _raise_in_backward(grad: Tensor, name: str) -> Tensor:
    raise RuntimeError(f"offroad's {name} has no gradient when it updates a cache in place")


# An operator, so that compiling a backward pass does not raise, but running it does.
_no_gradient = _define(
    "no_gradient", "(Tensor grad, str name) -> Tensor", _raise_in_backward, lambda grad, _: grad.new_empty(())
)


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.op_name = name
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        never = _no_gradient(grad, ctx.op_name)
        return None, None, *[never.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


def refuse_backward(name: str, results: Sequence[Any], inputs: list[Tensor]) -> tuple[Any, ...]:
    """Results that raise if differentiated. Much inference code omits no_grad, so forward must not."""
    return tuple(
        None if result is None else _RefuseBackward.apply(name, result, *inputs) for result in results
    )


class Traceable:
    """The operators of one op: pure, writing, and the pure one's backward."""

    def __init__(self, op: Any) -> None:
        self._op = op
        self._name = op.name
        returns = f"({', '.join(['Tensor'] * op.outputs)})"
        self._pure = _define(op.name, f"({parameters(op.call_type)}) -> {returns}", self._run, self._fake)
        if op.writable:
            signature = f"({parameters(op.call_type, op.writable)}) -> {returns}"
            self._writing = _define(f"{op.name}_update", signature, self._run, self._fake)
        self._backward = _define(
            f"{op.name}_backward",
            f"(Tensor[] grads, int[] wanted, {parameters(op.call_type)}) -> Tensor[]",
            self._differentiate,
            lambda grads, wanted, *fields: [fields[i].new_empty(fields[i].shape) for i in wanted],
        )
        torch.library.register_autograd(self._pure, self._pull_back, setup_context=save_fields, lib=_library)

    def __call__(self, call: tuple[Any, ...], writes: bool) -> tuple[Any, ...]:
        if not writes:
            return _as_tuple(self._pure(*call))
        inputs = needing_gradients(call)
        with torch.no_grad():
            results = _as_tuple(self._writing(*call))
        return refuse_backward(self._name, results, inputs) if inputs else results

    def _run(self, *fields: Any) -> Any:
        with torch.no_grad():
            return _as_returned(fields[0], self._op.dispatch(self._op.call_type(*fields)))

    def _fake(self, *fields: Any) -> Any:
        call = self._op.call_type(*fields)
        self._op.check_shapes(call)
        return _as_returned(fields[0], self._op.empty_results(call))

    def _pull_back(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        fields = saved_fields(ctx)
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        found = dict(zip(wanted, self._backward(list(grads), wanted, *fields), strict=True))
        return tuple(found.get(i) for i in range(len(fields)))

    def _differentiate(self, grads: list[Tensor], wanted: list[int], *fields: Any) -> list[Tensor]:
        # Operators run below autograd; leaving inference mode is the public way back above it.
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [
                value.detach().requires_grad_(i in wanted) if isinstance(value, Tensor) else value
                for i, value in enumerate(fields)
            ]
            results = self._op.run_portable(self._op.call_type(*leaves))
            used = [i for i, result in enumerate(results) if result is not None and result.requires_grad]
            inputs = [leaves[i] for i in wanted]
            if not used:
                return [tensor.new_zeros(tensor.shape) for tensor in inputs]
            found = torch.autograd.grad(
                [results[i] for i in used], inputs, [grads[i] for i in used], materialize_grads=True
            )
        return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


def save_fields(ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
    ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs])
    ctx.rest = [None if isinstance(value, Tensor) else value for value in inputs]


def saved_fields(ctx: Any) -> list[Any]:
    return [
        other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.rest, strict=True)
    ]


def _as_returned(like: Tensor, results: Sequence[Tensor | None]) -> Any:
    """An operator cannot return None, and returns a lone result bare."""
    filled = tuple(like.new_empty(0, dtype=torch.float32) if result is None else result for result in results)
    return filled if len(filled) > 1 else filled[0]


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)
