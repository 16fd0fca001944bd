"""A model copies a recurrent op's new state over the old one. The op can write it there itself."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from offroad.ops.delta_rule import call as delta_rule_call
from offroad.speedups.steps.trace import Node, View, found

aten = torch.ops.aten

# By name, since an op is registered only once it is imported.
_RULE, _SCAN = "offroad.delta_rule.default", "offroad.ssm_update.default"
_Call: Any = delta_rule_call.Call  # it holds views in place of tensors


def _updating(node: Node, copy: Node, uses: Counter[Any]) -> Node | None:
    call, (out, new) = _Call(*node.args), node.results
    if not (call.return_state and call.state and new and out and call.slots is call.cu_seqlens is None):
        return None
    if new.memory.storage is not None or uses[new.memory] != 2 or 0 in out.shape:
        return None
    target, source = copy.args[:2]
    if target.shape != source.shape:
        return None
    if (target.squeezed(), source.squeezed()) != (call.state.squeezed(), new.squeezed()):
        return None
    fields = tuple(call._replace(update=True, return_state=False))
    return Node(torch.ops.offroad.delta_rule_update.default, fields, {}, (out, None))


def _clone_before(nodes: Sequence[Node], at: int, uses: Counter[Any]) -> int | None:
    """Where the clone is made, if this scan updates one that stands in for its state and is then copied back."""
    state, clone = nodes[at + 1].args[:2]
    if type(clone) is not View or clone != replace(state, memory=clone.memory, offset=0):
        return None
    if clone.memory.storage is not None or uses[clone.memory] != 3 or clone not in nodes[at].args:
        return None
    for place in reversed(range(at + 1)):
        if any(x.memory is state.memory for x in found(nodes[place], View)):
            return place if nodes[place][:4] == (aten.clone.default, (state,), {}, (clone,)) else None
    return None


def updated_in_place(nodes: Sequence[Node]) -> list[Node]:
    """Only where the copy comes next, and nothing else uses the new state."""
    places = [
        i
        for i in range(len(nodes) - 1)
        if nodes[i + 1].op is aten.copy_.default and str(nodes[i].op) in (_RULE, _SCAN)
    ]
    uses = Counter(x.memory for x in found(nodes if places else (), View))
    changed: list[Node | None] = [*nodes]
    for i in places:
        if str(nodes[i].op) == _RULE:
            if node := _updating(nodes[i], nodes[i + 1], uses):
                changed[i : i + 2] = node, None
        elif (place := _clone_before(nodes, i, uses)) is not None:
            state, clone = nodes[i + 1].args[:2]
            args = tuple(state if x == clone else x for x in nodes[i].args)
            changed[place], changed[i], changed[i + 1] = None, nodes[i]._replace(args=args), None
    return [node for node in changed if node is not None]
