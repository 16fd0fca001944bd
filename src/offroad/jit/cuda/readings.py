"""nvcc reads a file twice, and only device code sees `__CUDA_ARCH__`. This makes one file of the two readings."""

import itertools
import re
from dataclasses import dataclass

from offroad.jit.cuda.features import Refusal
from offroad.jit.cuda.tokens import Source

_QUALIFIERS = ("__host__", "__device__", "__forceinline__", "__inline__", "inline", "static")
_NOT_FUNCTIONS = ("__attribute__", "alignas", "decltype", "sizeof")
_SCOPES = {"namespace", "struct", "class", "union", "extern"}

Key = tuple[str, ...]


@dataclass(frozen=True)
class _Function:
    name: str
    head: frozenset[str]
    scope: Key
    start: int
    opening: int

    @property
    def is_for_device(self) -> bool:
        return bool(self.head & {"__device__", "__global__"})

    @property
    def is_for_host(self) -> bool:
        return "__host__" in self.head or not self.is_for_device


class _Reading:
    """The program's functions and other declarations, each by its spelling and that of its scopes."""

    def __init__(self, text: str, ours: str) -> None:
        self.source = Source(text, ours)
        self.functions: dict[Key, _Function] = {}
        self.declarations: dict[Key, range] = {}
        self._read(0, ())

    def _read(self, start: int, scope: Key) -> None:
        s = self.source
        for i in s.walk(start):
            if s[i] not in (";", "{"):
                continue
            head = frozenset(s.words[start:i])
            key = (*scope, *(word for word in s.words[start:i] if word not in _QUALIFIERS))
            names = [s[j - 1] for j in s.walk(start, i) if s[j] == "(" and s[j - 1] not in _NOT_FUNCTIONS]
            if s[i] == ";":
                if s.is_own(i):
                    self.declarations[key] = range(start, i)
            elif names and s[s.after(i)] not in ("{", ","):
                if s.is_own(i) and i in s.partner:
                    self.functions[key] = _Function(names[0], head, scope, start, i)
            elif not names and head & _SCOPES and "enum" not in head and s[i - 1] != "=":
                self._read(i + 1, key)
            else:
                continue  # an initializer
            start = s.after(i)

    def body(self, function: _Function) -> list[str]:
        return self.source.words[function.opening : self.source.after(function.opening)]

    def text(self, start: int, end: int) -> str:
        return _marker(self.source, start) + self.source.between(start, end)

    def host_words(self, function: _Function) -> list[str]:
        """Its body without those of its device lambdas."""
        s, i, words, in_head = self.source, function.opening, [], False
        while i < s.after(function.opening):
            words.append(s[i])
            in_head |= s[i] == "__device__"
            i, in_head = (s.after(i), False) if in_head and s[i] == "{" else (i + 1, in_head)
        return words

    def defined_by(self, declaration: range) -> set[str]:
        s = self.source
        words = itertools.takewhile(lambda i: s[i] != "(", declaration)
        ends = ("=", "{", "[", ";")
        return {s[i] for i in words if s.is_name(i) and s[i + 1] in ends and s[i] != "enum"}

    def defined_unlike(self, other: "_Reading") -> set[str]:
        declarations = (each for key, each in self.declarations.items() if key not in other.declarations)
        functions = (each for key, each in self.functions.items() if key not in other.functions)
        return {each.name for each in functions if each.name.isidentifier()}.union(
            *map(self.defined_by, declarations)
        )


def merged(for_device: str, for_host: str, ours: str) -> str:
    """The device's reading, with the host's in what the host runs. Both still have the word `__host__`."""
    device, host = _Reading(for_device, ours), _Reading(for_host, ours)
    s = device.source
    unlike = device.defined_unlike(host) & host.defined_unlike(device)
    used: set[str] = set()
    for key, function in device.functions.items():
        other = host.functions.get(key)
        if other is None or not other.is_for_host or device.host_words(function) == host.host_words(other):
            continue
        opening, closing = function.opening, s.partner[function.opening]
        if "constexpr" in function.head:
            unlike.add(function.name)
            continue
        if "__device__" in host.body(other):
            raise _refusal("a function with a device lambda", s.where(opening))
        hosts = host.text(other.opening + 1, host.source.partner[other.opening]) + _marker(s, closing)
        used.update(host.body(other))
        if function.is_for_device:
            s.insert(opening + 1, "if (::offroad::on_device()) {")
            s.insert(closing, f"}} else {{{hosts}}}")
        else:
            s.drop(opening + 1, closing)
            s.insert(closing, hosts)
    _refuse_uses(host, unlike)
    _add_helpers(device, host, used)
    return re.sub(r"\b__host__\b", " ", s.text())


def _add_helpers(device: _Reading, host: _Reading, used: set[str]) -> None:
    """Each function that only the host's reading has, and calls, goes before the next that both have."""
    following: dict[Key, int] = {}
    helpers = []
    for key, function in reversed(host.functions.items()):
        if key in device.functions:
            following[function.scope] = device.functions[key].start
        elif function.name in used and function.scope in following:
            used.update(host.body(function))
            helpers.append((following[function.scope], function))
    for place, function in reversed(helpers):
        text = host.text(function.start, host.source.after(function.opening))
        device.source.insert(place, text + _marker(device.source, place))


def _refuse_uses(host: _Reading, unlike: set[str]) -> None:
    """One file cannot give such a name both of its meanings."""
    s = host.source
    for declaration in host.declarations.values():
        if unlike.intersection(s.words[declaration.start : declaration.stop]):
            unlike |= host.defined_by(declaration)
    for function in host.functions.values():
        if not (function.is_for_device or "constexpr" in function.head):
            for name in sorted(unlike.intersection(host.host_words(function))):
                raise _refusal(f"`{name}`, which host code uses,", s.where(function.opening))


def _refusal(what: str, where: str) -> Refusal:
    return Refusal(f"__CUDA_ARCH__ gives {what} two meanings at {where}, and offroad compiles only one")


def _marker(source: Source, i: int) -> str:
    return '\n# {1} "{0}"\n'.format(*source.places[i])
