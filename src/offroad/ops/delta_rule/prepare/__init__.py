"""The step between the convolution and the delta rule: it splits packed rows and computes the gates."""

from offroad.ops._dispatch import Op
from offroad.ops.delta_rule.prepare import native, portable
from offroad.ops.delta_rule.prepare.call import Call, check_shapes, empty_results

_op = Op(
    name="delta_rule_prepare",
    part_of="delta_rule",
    call_type=Call,
    outputs=5,
    check_shapes=check_shapes,
    empty_results=empty_results,
    portable=portable.run,
    native=native.kernel,
)
