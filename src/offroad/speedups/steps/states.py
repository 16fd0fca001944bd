"""A model copies the delta rule's new state over the old one. The op can write it there itself."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from offroad.ops.delta_rule import call as delta_rule_call
from offroad.speedups.steps.trace import Node, View, found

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


def updated_in_place(nodes: Sequence[Node]) -> list[Node]:
    """Only where the copy comes next, and nothing else uses the new state."""
    rule, copy = torch.ops.offroad.delta_rule.default, torch.ops.aten.copy_.default
    places = [i for i in range(len(nodes) - 1) if nodes[i].op is rule and nodes[i + 1].op is copy]
    uses = Counter(x.memory for x in found(nodes if places else (), View))
    changed = list(nodes)
    for i in reversed(places):
        if node := _updating(nodes[i], nodes[i + 1], uses):
            changed[i : i + 2] = [node]
    return changed
