"""A compiled step. Its intermediate results share one arena, by how long each is needed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from offroad.base import process, report
from offroad.ops import _dispatch, _extension
from offroad.speedups.steps import lowering
from offroad.speedups.steps.kernels import Call
from offroad.speedups.steps.loops import Loop
from offroad.speedups.steps.trace import Memory, Node, View, changed_by, found, mapped

_ALIGNMENT = 64
_LONGEST_AXIS = 2**31 - 1  # that the native module takes
_MOST_SERIAL_ITEMS = 16384
_GATHERS = {"index", "index_select", "embedding", "gather"}
_ROUTING = {"softmax", "_softmax", "topk", "sort", "histc", "cumsum", "sum", "floor_divide", "index_put"}
_REPORTED_AS = {"linears": "linear", "masked_attention": "attention", "delta_rule_prepare": "delta_rule"}


@contextmanager
def below_the_program() -> Iterator[None]:
    """Autocast's casts are among a step's operators already, and modes have seen them."""
    with torch.inference_mode(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        yield


def _views(instruction: lowering.Instruction) -> Iterator[View]:
    return iter(instruction.operands) if isinstance(instruction, Loop) else found(instruction, View)


def _is_native(call: Call) -> bool:
    return hasattr(_extension.module, call.kernel)


def _needs_threads(call: Call) -> bool:
    """Unless it is a kernel of ours, or an operator that one thread computes as fast and with the same bits."""
    if call.kernel:
        return not _is_native(call)
    if call.op is None or call.op.namespace != "aten":
        return True
    name = call.op._opname.removesuffix("_")
    if name in ("softmax", "_softmax") and call.args[1] not in (-1, len(call.args[0].shape) - 1):
        return True  # along another axis, its bits depend on how it is split
    touched = found(call.results if name in _GATHERS else call, View)
    is_small = all(math.prod(x.shape) <= _MOST_SERIAL_ITEMS for x in touched)
    return not (is_small and (torch.Tag.pointwise in call.op.tags or name in _GATHERS | _ROUTING))


def _plan(instructions: Sequence[lowering.Instruction]) -> tuple[dict[Memory, int], int]:
    """Where each of the step's own memories starts in the arena, and the arena's size."""
    used = [
        list(dict.fromkeys(x.memory for x in _views(each) if x.memory.storage is None))
        for each in instructions
    ]
    last = {memory: position for position, memories in enumerate(used) for memory in memories}
    starts: dict[Memory, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    size = _ALIGNMENT
    for position, memories in enumerate(used):
        for memory in memories:
            if memory in starts:
                continue
            if spare := free[memory.nbytes]:
                starts[memory] = spare.pop()  # the latest, which is still in cache
            else:
                starts[memory], size = size, size + -(-memory.nbytes // _ALIGNMENT) * _ALIGNMENT
        for memory in memories:
            if last[memory] == position:
                free[memory.nbytes].append(starts[memory])
    return starts, size


def deliver(function: Any, position: int, slot: Tensor, result: Tensor | None) -> None:
    if result is not None and result.shape == slot.shape:
        slot.copy_(result)
    elif position == 0:  # the others are kept for a backward pass, and a graph's first replay saw them unused
        got = "nothing" if result is None else f"the shape {list(result.shape)}"
        raise RuntimeError(
            f"in a replayed step, {function} gave {got} for a result that was {list(slot.shape)}"
        )


class Program:
    def __init__(self, nodes: Sequence[Node]) -> None:
        with below_the_program():
            instructions = lowering.instructions(nodes)
            self._starts, size = _plan(instructions)
            self._arena = torch.zeros(size, dtype=torch.int8, device="cpu").untyped_storage()
            self._tensors: dict[View, Tensor] = {}
            self._native = _extension.module.Program(deliver)
            instructions = list(map(self._checked, instructions))
            self._load(instructions, [x.memory for node in nodes for x in changed_by(node)])
        calls = [each for each in instructions if not isinstance(each, Loop)]
        self._counts: Counter[tuple[str, str, str]] = Counter()
        for call in calls:
            if _is_native(call):
                key = _REPORTED_AS.get(call.kernel, call.kernel), "native", "cpu"
                self._counts[key] += len(call.fields) if call.kernel == "linears" else 1
        self.operators, self.left_to_torch = len(nodes), sum(not call.kernel for call in calls)
        self.outside = [tensor for view, tensor in self._tensors.items() if view.memory.storage is not None]
        del self._starts, self._tensors

    def _tensor(self, view: View) -> Tensor:
        if view.memory.storage is None:  # so that layers share their tensors, which then stay in cache
            start = self._starts[view.memory] // view.dtype.itemsize
            view = View(_ARENA, view.dtype, view.offset + start, view.shape, view.strides)
        if (tensor := self._tensors.get(view)) is None:
            tensor = self._tensors[view] = view.on(
                self._arena if view.memory is _ARENA else view.memory.storage
            )
        return tensor

    def _checked(self, each: lowering.Instruction) -> lowering.Instruction:
        """Leaves a call to its op if that would first copy an input, which the bare kernel does not."""
        if isinstance(each, Loop) or (op := _dispatch.BY_NAME.get(each.kernel)) is None:
            return each
        if not op.written(call := op.call_type(*each.fields)):
            return each
        return each._replace(kernel="") if op.copies_an_input(mapped(call, View, self._tensor)) else each

    def _load(self, instructions: Sequence[lowering.Instruction], changed: Sequence[Memory]) -> None:
        # Loops are given their addresses as a run starts. A lazy copy moves when it is first written, even by a
        # call, so all that will be written is made to move then.
        written = dict.fromkeys(x for x in changed if x.storage is not None and x.nbytes)
        used = (x.memory for each in instructions if isinstance(each, Loop) for x in each.operands)
        outside = written | dict.fromkeys(x for x in used if x.storage is not None)
        numbers = {memory: number for number, memory in enumerate(outside, 1)}
        self._written = 1 + len(written)
        self._buffers = (
            View(_ARENA, torch.int8, 0, (min(len(self._arena), _LONGEST_AXIS),), (1,)).on(self._arena),
            *(self._tensor(View(x, torch.int8, 0, (1,), (1,))) for x in outside),
        )
        kinds = {kind: number for number, kind in enumerate(_extension.module.LOOPS)}
        for each in instructions:
            if not isinstance(each, Loop):
                parts = mapped(tuple(each[1:-1]), View, self._tensor)
                self._native.add_call(each.kernel, *parts, _needs_threads(each))
                continue
            layout, places = list(each.operands[0].shape), []
            for x in each.operands:
                size = x.dtype.itemsize
                layout += [stride * size for stride in x.strides]
                places.append(
                    (numbers.get(x.memory, 0), self._starts.get(x.memory, 0) + x.offset * size, x.dtype)
                )
            self._native.add_loop(
                kinds[each.kind],
                each.in_floats,
                each.wraps,
                each.divisor,
                each.depth,
                each.step,
                tuple(layout),
                places,
            )

    def run(self) -> None:
        # As `below_the_program`, with no Python in which Ctrl-C could leave one of them on.
        with torch._C._InferenceMode(True), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            self._native.run(self._buffers, self._written, 1 if process.forked else torch.get_num_threads())
        for key, count in self._counts.items():
            report.count(key, count)


_ARENA = Memory(0)
