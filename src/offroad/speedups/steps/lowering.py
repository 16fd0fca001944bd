"""Turns a trace's nodes into instructions: loops, calls of offroad's kernels, and calls of torch's operators."""

from collections.abc import Sequence

import torch

from offroad.speedups.steps import indexing, kernels, loops, states
from offroad.speedups.steps.kernels import Call
from offroad.speedups.steps.loops import Loop
from offroad.speedups.steps.trace import Node, View, written_by

Instruction = Loop | Call

_BLANK = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_RULES = loops.RULES | indexing.RULES
# Their last bits, or their choice between equal items, may differ from torch's.
INEXACT_LOOPS = {
    *("sum", "sum_rows", "cumsum", "softmax"),
    *("sqrt", "exp", "cos", "sin", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "softplus"),
    *("argsort", "topk", "unsorted_topk"),
}
_MOST_ROWS_TOGETHER = 11
_FARTHEST_LAYER = 24  # instructions back: a norm may lie between two layers that share their input


def lowered(node: Node) -> list[Instruction] | None:
    """None if a rule has nothing better than the operator itself."""
    op, args, kwargs, results = node[:4]
    if not isinstance(op, torch._ops.OpOverload):
        return None
    if (kernel := kernels.RULES.get(op)) is not None and results and results[0]:
        return kernel(results[0], *args, **kwargs)
    in_place = op._schema.is_mutable
    if op.namespace != "aten" or (in_place and not op._opname.endswith("_")):  # then it is given its results
        return None
    name = op._opname.removesuffix("_") if in_place else op._opname
    if name in _BLANK:
        return []
    found = None
    if len(results) == 2 and None not in results and name in indexing.RULES_OF_PAIRS:
        found = indexing.RULES_OF_PAIRS[name](results, *args, **kwargs)
    elif len(results) == 1 and name in _RULES and type(out := args[0] if in_place else results[0]) is View:
        found = _RULES[name](out, *args, **kwargs)
    return None if found is None else [*found]


def keeps_bits(node: Node) -> bool:
    """Whether it is lowered only to loops that round as torch's do."""
    return all(isinstance(each, Loop) and each.kind not in INEXACT_LOOPS for each in lowered(node) or ())


def _called(node: Node) -> Call:
    op, args, kwargs, results = node[:4]
    if not isinstance(op, torch._ops.OpOverload):
        return Call("", (), op, args, kwargs, results)
    if op.namespace != "offroad":
        return Call("", (), op._op, args, kwargs, results, op)
    # An op returns an empty tensor for a result that was not asked for.
    wanted = tuple(None if x is None or 0 in x.shape else x for x in results)
    return Call(op._opname.removesuffix("_update"), args, op, args, kwargs, wanted)


def instructions(nodes: Sequence[Node]) -> list[Instruction]:
    found: list[Instruction] = []
    settled = 0  # nothing may move ahead of a write
    for node in states.updated_in_place(nodes):
        made = lowered(node) if node.is_lowered else None
        for instruction in [_called(node)] if made is None else made:
            if not _join_earlier(found, max(settled, len(found) - _FARTHEST_LAYER), instruction):
                found.append(instruction)
        if not isinstance(node.op, torch._ops.OpOverload) or written_by(*node[:3]):
            settled = len(found)
    return found


def _is_small_layer(call: Instruction) -> bool:
    if not (isinstance(call, Call) and call.kernel == "linear" and call.results[0]):
        return False
    x, *parts, gate, _, _, offsets, _ = call.fields
    is_settled = all(part is None or part.memory.storage is not None for part in parts)
    return len(x.shape) == 2 and x.shape[0] <= _MOST_ROWS_TOGETHER and is_settled and gate is offsets is None


def _join_earlier(found: list[Instruction], first: int, call: Instruction) -> bool:
    """Runs linear layers that share their input in one call."""
    if not _is_small_layer(call):
        return False
    assert isinstance(call, Call)
    weights = {part.memory for part in call.fields[1:5] if part is not None}
    for position in reversed(range(first, len(found))):
        earlier = found[position]
        made = earlier.operands[:1] if isinstance(earlier, Loop) else earlier.results
        if any(view is not None and view.memory in weights for view in made):
            return False
        if isinstance(earlier, Call) and (earlier.kernel == "linears" or _is_small_layer(earlier)):
            calls = earlier.fields if earlier.kernel == "linears" else (earlier.fields,)
            theirs, ours = calls[0][0], call.fields[0]
            if theirs.shape == ours.shape and theirs.squeezed() == ours.squeezed():
                calls = (*calls, call.fields)
                found[position] = Call(
                    "linears", calls, kernels.run_together, calls, {}, earlier.results + call.results
                )
                return True
    return False
