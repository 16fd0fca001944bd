"""Turns one preprocessed CUDA file into C++ for the CPU."""

import json
import os
import re

from offroad.jit.cuda import device, features
from offroad.jit.cuda.tokens import Source

_GIVING_ADDRESSES = {
    *("data", "data_ptr", "const_data_ptr", "mutable_data_ptr", "storage", "accessor"),
    *("packed_accessor", "packed_accessor32", "packed_accessor64", "generic_packed_accessor"),
}
_TORCH = ("torch", "at")
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor")
_ENUMS = ("DeviceType", "DispatchKey", "Backend")
_NAMES_A_DEVICE = re.compile("cuda|dev|opt", re.IGNORECASE)


def rewrite(source: Source, adds_typename: bool = False) -> str:
    """`adds_typename` is for source where the compiler has asked for that keyword, which nvcc does not."""
    for i, feature in features.uses(source):
        raise features.Refusal(f"it uses {feature} at {source.where(i)}, which offroad does not run")
    device.rewrite(source)
    s = source
    kernels = {_name_declared(s, i) for i, word in enumerate(s.words) if word == "__global__"}
    for i, word in enumerate(s.words):
        is_member = s[i - 1] in (".", "->") or (s[i - 1] == "template" and s[i - 2] in (".", "->"))
        if word == "<" and s.reads(i, "<", "<", "<") and s[i - 1] != "operator":
            _launch(s, i)
        elif word in _GIVING_ADDRESSES and is_member and s[i + 1] in ("<", "(" * (word != "data")):
            dot = i - 1 - (s[i - 1] == "template")
            s.insert(s.start_of_operand(dot - 1), " ::offroad::pointed(")
            s.insert(dot, ")")
        elif word in kernels:
            _address(s, i)
        elif is_member and s.is_own(i) and _goes_to_the_host(s, i):
            s.insert(s.partner[i + 1], ").clone(")
        elif is_member and s.is_own(i) and _is_a_device_index(s, i):
            s.insert(s.start_of_operand(i), " ::offroad::device_index(")
            s.replace(i + 2, "))")
        elif (word == "from_blob" or word in _FACTORIES) and s.is_own(i) and _is_for_the_host(s, i):
            _copy_when_moved(s, i)
        elif word == "checkAllSameGPU" and s.is_own(i):
            s.replace(i, "checkAllDefined")
        elif word == "__assert_fail":
            s.replace(i, word if s.is_name(i - 1) else "offroad_assert_fail")
        elif word == "cudaLaunchKernel" and s[i + 1] == s[i + 2] == "(" and "void" in s.words[i + 3 : i + 5]:
            s.drop(i + 2, s.after(i + 2))  # the kernel's type says what its arguments are
        elif ("cuda" in word or "CUDA" in word) and s.is_own(i):
            _device(s, i, is_member)
        elif adds_typename and word == "::" and _makes_a_temporary(s, i):
            s.insert(i - 1, " typename ")
    return s.text()


def _makes_a_temporary(s: Source, colons: int) -> bool:
    """As in `Traits::Load(storage).Load(...)`."""
    is_call = s[colons + 2] == "(" and s[s.after(colons + 2)] == "."
    return is_call and s[colons - 2] in (";", "{", "}", "=", ")", "else") and s.is_own(colons)


def _goes_to_the_host(s: Source, i: int) -> bool:
    """As `x.cpu()` and `x.to(torch::kCPU)` do, which copy on a GPU."""
    return s.reads(i, "cpu", "(", ")") or (s.reads(i, "to", "(") and s.reads(i + 3, "::", "kCPU", ")"))


def _is_a_device_index(s: Source, i: int) -> bool:
    is_named = s[i] in ("get_device", "get_device_index") or s.reads(i - 4, "device", "(", ")", ".", "index")
    return is_named and s.reads(i + 1, "(", ")")


def _is_for_the_host(s: Source, call: int) -> bool:
    """Whether this call makes a tensor, and gives it no device."""
    arguments = range(call + 1, s.after(call + 1))
    spelling = s.spelling(arguments)
    if s[call] == "from_blob":
        return not ({"kCUDA", "CUDA"} & {s[i] for i in arguments} or ".options(" in spelling)
    if s[call - 2] not in _TORCH or s[call + 1] != "(":
        return False
    may_be_options = s[arguments.stop - 3] in (",", ".", "->") and s.is_name(arguments.stop - 2)
    names_one = _NAMES_A_DEVICE.search(spelling.replace("TensorOptions", ""))
    return "kCPU" in spelling or not (may_be_options or names_one)


def _copy_when_moved(s: Source, call: int) -> None:
    """A move to the device copies the host's memory, which may then change or be freed."""
    ends = [s.after(call + 1)]
    start = s.start_of_operand(call)
    if s[start - 1] == "=" and s[ends[0]] == ";":
        last = max(s.walk(ends[0]))
        ends = [i + 1 for i in range(ends[0], last) if s[i] == s[start - 2] and s[i - 1] not in (".", "->")]
    for end in ends:
        is_move = s.reads(end, ".", "cuda", "(") or (
            s.reads(end, ".", "to", "(")
            and _NAMES_A_DEVICE.search(s.spelling(range(end + 2, s.after(end + 2))))
        )
        if is_move:
            s.insert(end, ".clone()")


def _name_declared(s: Source, mark: int) -> str | None:
    opening = (i for i in s.walk(mark) if s[i] == "(" and s[i - 1] != "__attribute__")
    return next((s[i - 1] for i in opening if s.is_name(i - 1)), None)


def _label(s: Source, kernel: range) -> str:
    file, line = s.places[kernel.start]
    return json.dumps(f"{s.spelling(kernel).partition('<')[0]} ({os.path.basename(file)}:{line})")


def _launch(s: Source, opening: int) -> None:
    closing = next((i for i in s.walk(opening) if s.reads(i, ">", ">", ">", "(")), None)
    if closing is None or closing + 3 not in s.partner:
        return  # the compiler will say what is wrong
    start = s.start_of_operand(opening - 1)
    arguments = s.between_commas(closing + 4, s.partner[closing + 3])
    # These have no type until they meet the kernel's parameter, so they cannot be passed on.
    inline = [each for each in arguments if s.spelling(each) in ("0", "__null") or s[each.start] == "{"]
    parameters, passed = "const auto&... offroad_all", "offroad_all..."
    if inline:
        parameters = ",".join(f"const auto& offroad_{each.start}" for each in arguments)
        passed = ",".join(
            s.spelling(each) if each in inline else f"offroad_{each.start}" for each in arguments
        )
        for each in inline:
            s.drop(each.start, each.stop)
            s.replace(each.start, "0")
    s.insert(start, f" ::offroad::launcher({_label(s, range(start, opening))}, [=]({parameters}) {{ ")
    s.drop(opening, opening + 3)
    s.replace(opening, f"({passed}); }}, ")
    s.drop(closing, closing + 3)
    s.replace(closing, ")")


def _address(s: Source, name: int) -> None:
    """A kernel that is cast to `void*` is noted with its signature, for cudaLaunchKernel."""
    start = s.start_of_operand(name)
    cast = start - (s[start - 1] == "&")
    if s.reads(cast - 3, "void", "*", ")") or s.reads(cast - 4, "void", "*", ">", "("):
        end = (s.closing_angle(name + 1) or name if s[name + 1] == "<" else name) + 1
        s.insert(cast, f" ::offroad::known({_label(s, range(start, end))}, ")
        s.insert(end, ")")


def _device(s: Source, i: int, is_member: bool) -> None:
    """The CPU's tensors are the device's."""
    word = s[i]
    is_in_scope = s[i - 2] in _ENUMS or (word == "CUDA" and s[i - 2] in _TORCH)
    if word == "kCUDA" or (word.endswith("CUDA") and s[i - 1] == "::" and is_in_scope):
        s.replace(i, word.replace("CUDA", "CPU"))
    elif re.fullmatch(r'"cuda(:\d+)?"', word) and {s[i - 2], s[i - 3]} & {"Device", "device", "to"}:
        s.replace(i, '"cpu"')
    elif word == '"CUDA"' and s[i - 4].startswith("STABLE_TORCH_LIBRARY_IMPL"):
        s.replace(i, '"CPU"')
    elif s.reads(i - 2, "torch", "::", "cuda", "::"):
        s.replace(i - 2, "at")
    elif word == "cuda" and is_member and s.reads(i + 1, "(", ")"):
        s.replace(i, "cpu")
    elif word == "is_cuda" and is_member and s.reads(i + 1, "(", ")"):
        if s.reads(s.start_of_operand(i) - 3, "!", "(", "!"):
            return  # a check that a tensor is the host's, which it is too
        s.replace(i, "is_cpu")
        if s.reads(i - 5, ".", "type", "(", ")"):
            s.replace(i - 4, "device")
