"""nvcc evaluates a call's arguments from the left, and kernels count on it: `make_float2(*p++, *p++)`."""

from collections.abc import Collection

from offroad.jit.cuda import features
from offroad.jit.cuda.tokens import Source

_PASSED_ON = "(static_cast<decltype(offroad_each)>(offroad_each)...); }, ::offroad::FromTheLeft{"


def keep_in_order(s: Source, body: range, functions: Collection[str]) -> None:
    """For each call of which two arguments step one variable, or make the same call of one of these functions."""
    assembly_end = 0
    for opening in body:
        assembly_end = features.assembly_at(s, opening) or assembly_end
        if opening < assembly_end:  # it has been dropped
            continue
        is_template = s[opening - 1] == ">" and s.opening_angle(opening - 1) is not None
        if s[opening] != "(" or opening not in s.partner or not (s.is_name(opening - 1) or is_template):
            continue
        parts = s.between_commas(opening + 1, s.partner[opening])
        if len(parts) < 2 or any(s[part.start] == "{" for part in parts):
            continue
        effects = [effect for part in parts for effect in _effects(s, part, functions)]
        if len(set(effects)) == len(effects):
            continue
        start = s.start_of_operand(opening - 1)
        if s.is_name(start - 1) or (s[start - 1] == ">" and s.opening_angle(start - 1) is not None):
            s.replace(opening, "{")  # it declares a variable
            s.replace(s.partner[opening], "}")
        else:
            s.insert(start, " ::offroad::call([&](auto&&... offroad_each) -> decltype(auto) { return ")
            s.replace(opening, _PASSED_ON)
            s.replace(s.partner[opening], "})")


def _effects(s: Source, argument: range, functions: Collection[str]) -> set[str]:
    found = set()
    for i in filter(s.is_name, argument):
        if s.between(i + 1, i + 3) in ("++", "--"):
            found.add(s[i])
        elif s[i] in functions and s[i + 1] == "(":
            found.add(s.spelling(range(s.start_of_operand(i), s.after(i + 1))))
    return found
