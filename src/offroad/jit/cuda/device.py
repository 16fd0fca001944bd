"""Rewrites device functions: shared memory, the built-in variables, and each statement's place for lockstep."""

import itertools
import json
import os
from collections.abc import Iterator

from offroad.jit.cuda import arguments, features
from offroad.jit.cuda.tokens import Source

_BUILT_IN = ("threadIdx", "blockIdx", "blockDim", "gridDim")
_CHECKED = {
    **{name: f"offroad_{name}" for name in ("memcpy", "memset", "printf", "sincos", "modf", "frexp")},
    **{f"{name}f": f"offroad_{name}" for name in ("sincos", "modf", "frexp")},
    **{f"__builtin_{name}": f"offroad_{name}" for name in ("memcpy", "memset")},
}
_ATTRIBUTES = ("__attribute__", "alignas")
_STATIC = ("using", "typedef", "constexpr", "static_assert", "struct", "enum", "union", ";")


def rewrite(source: Source) -> None:
    _Rewriter(source).run()


class _Rewriter:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.numbers = itertools.count(1)
        self.bodies: set[int] = set()
        self.declared: set[int] = set()  # the words `__shared__` that have been dealt with
        self.everywhere: dict[str, str] = {}  # shared variables outside any function, with their bindings
        self.in_scope: list[str] = []
        self.functions: set[str] = set()  # the program's, for the device
        self.members = list(self.members_named_as_built_ins())

    def run(self) -> None:
        s = self.source
        for i, word in enumerate(s.words):
            if word in ("__global__", "__device__", "__constant__"):
                # What is not inlined could be passed a struct without the instrumentation seeing it.
                s.replace(i, "__attribute__((flatten))" if word == "__global__" else " ")
                self.declaration(i)
            elif word == "__shared__" and i not in self.declared:
                start = self.start_of_declaration(i)
                self.everywhere |= self.shared(start, self.end_of(start))
            elif word == "__forceinline__":
                others = {s[j] for j in self.specifiers(i) if j != i}
                s.replace(i, " " if others & {"inline", "__inline__", "__inline"} else "inline")
            elif word in ("__noinline__", "__managed__", "__restrict") and s[i - 1] != "(":
                s.replace(i, " ")

    def start_of_declaration(self, i: int) -> int:
        s = self.source
        while s[i - 1] not in (";", "{", "}", ":", ""):
            i -= 1
        return i

    def specifiers(self, i: int) -> list[int]:
        words = self.source.walk(self.start_of_declaration(i))
        return list(itertools.takewhile(lambda j: self.source[j] not in (";", "{", "="), words))

    def end_of(self, start: int) -> int:
        """Of a simple statement, after its semicolon."""
        end = start + 1
        for i in self.source.walk(start):
            end = self.source.after(i)
            if self.source[i] == ";":
                break
        return end

    def declaration(self, mark: int) -> None:
        s = self.source
        is_function, in_initializers = s[mark - 1] == "]", False
        for i in s.walk(mark):
            is_function |= s[i] == "operator" or (s[i] == "(" and s[i - 1] not in _ATTRIBUTES)
            in_initializers |= s[i] == ":"
            if s[i] == "{" and is_function and not (in_initializers and s[i - 1] not in (")", "}", ".")):
                return self.function(mark, i)
            if s[i] == ";" or (s[i] in ("=", "{") and not is_function):
                break
        # Each file has its own device variables.
        words = {s[i] for i in self.specifiers(mark)}
        is_last = s[mark + 1] not in ("__device__", "__constant__")
        if not is_function and is_last and not words & {"static", "extern", "__shared__", "template"}:
            s.insert(self.start_of_declaration(mark), "static ")

    def function(self, start: int, body: int) -> None:
        s = self.source
        if body in self.bodies or body not in s.partner:
            return
        end = s.partner[body]
        # A program may use these names for variables of its own.
        shadowed = {s[i] for i in range(start, end) if s[i] in _BUILT_IN and s.is_name(i - 1)}
        for i in range(start, end):
            if s[i - 1] in (".", "->"):
                continue
            if s[i] in _BUILT_IN and s[i] not in shadowed and not self.is_member(i):
                s.replace(i, f"offroad::{s[i]}()")
            elif s[i] in _CHECKED and s[i + 1] == "(" and i > body:
                s.replace(i, _CHECKED[s[i]])
            elif s[i] in ("copy", "copy_n") and s.reads(i - 2, "std", "::"):  # these call memmove
                s.replace(i, f"offroad_{s[i]}")
        parameters, used = set(s.words[start:body]), set(s.words[body:end])
        self.in_scope = [name for name in self.everywhere if name in used - parameters]
        self.body(body, "".join(self.everywhere[name] for name in self.in_scope))
        if s.is_own(body):
            arguments.keep_in_order(s, range(body, end), self.functions)
            self.functions.update(s[i - 1] for i in s.walk(start, body) if s[i] == "(")

    def is_member(self, i: int) -> bool:
        s = self.source
        return any(i in within for name, within in self.members if name == s[i])

    def members_named_as_built_ins(self) -> Iterator[tuple[str, range]]:
        """With the words of their classes."""
        s = self.source
        for i, word in enumerate(s.words):
            if word in ("struct", "class") and s[i + 2] not in (",", ">", "=", ")"):
                body = next((j for j in s.walk(i) if s[j] in ("{", ";", "(")), i)
                for j in s.walk(body + 1) if s[body] == "{" else ():
                    if s[j] in _BUILT_IN and (s.is_name(j - 1) or s[j - 1] == ","):
                        yield s[j], range(body, s.after(body))

    def body(self, opening: int, bindings: str = "") -> None:
        s = self.source
        self.bodies.add(opening)
        closing = s.partner[opening]
        if opening + 1 == closing:
            return
        is_one_expression = s[opening + 1] == "return" and self.end_of(opening + 1) == closing
        s.insert(opening + 1, bindings + ("" if is_one_expression else self.scope()) + "{")
        if is_one_expression:
            self.lambdas(opening + 1, closing)
        else:
            self.block(opening)
        s.insert(closing, "}")

    def scope(self) -> str:
        return f"::offroad::Scope offroad_scope({next(self.numbers)});"

    def block(self, opening: int) -> int:
        outer, i = list(self.in_scope), opening + 1
        while i < self.source.partner[opening]:
            i = self.statement(i)
        self.in_scope = outer
        return self.source.after(opening)

    def braced(self, i: int, scope: str) -> int:
        self.source.insert(i, "{" + scope)
        end = self.statement(i)
        self.source.insert(end, "}")
        return end

    def statement(self, i: int) -> int:
        """Returns where it ends."""
        s = self.source
        if s[i] == "{" and i in s.partner:
            return self.block(i)
        if s[i] == "case" or (s[i].isidentifier() and s[i + 1] == ":"):
            colon = next((j for j in s.walk(i) if s[j] == ":"), i)
            return colon + 1 if s[colon + 1] == "}" else self.statement(colon + 1)
        if s.reads(i, "[", "[") and s[i + 2] in ("likely", "unlikely", "fallthrough"):
            return self.statement(s.after(i))
        if s[i] not in _STATIC:
            s.insert(i, f"::offroad::at({next(self.numbers)});")
        if s[i] == "do":
            return self.end_of(self.braced(i + 1, self.scope()))
        if s[i] not in ("if", "for", "while", "switch"):
            return self.simple(i, self.end_of(i))
        inner = s.after(i + 1 + (s[i + 1] == "constexpr"))
        self.lambdas(i, inner)
        if s[i] == "switch":
            return self.statement(inner)
        if s[i] != "if":
            return self.braced(inner, self.scope())
        # Two branches are sibling scopes, since a GPU may take either first.
        end = self.braced(inner, self.scope())
        return self.braced(end + 1, self.scope()) if s[end] == "else" else end

    def simple(self, start: int, end: int) -> int:
        s = self.source
        if any(s[i] == "__shared__" for i in s.walk(start, end)):
            bindings = self.shared(start, end)
            s.insert(end, "".join(bindings.values()))
            self.in_scope += bindings
        elif after := features.assembly_at(s, start):
            place = os.path.basename(s.where(start))  # a cached library also serves copies in other folders
            why = f"it reaches {features.PTX} at {place}, which offroad does not run"
            s.drop(start, after)
            s.insert(start, f"::offroad::fail({json.dumps(why)})")
        else:
            self.lambdas(start, end)
        return end

    def lambdas(self, i: int, end: int) -> None:
        s = self.source
        while i < end:
            is_lambda = s[i] == "[" and not s.is_name(i - 1) and s[i - 1] not in (")", "]", "[", "}", ">")
            body = next((j for j in s.walk(i) if s[j] in ("{", ";", "=")), i) if is_lambda else i
            if is_lambda and s[i + 1] != "[" and s[body] == "{" and body in s.partner:
                # Shared variables are now references, which `[=]` would copy and `[]` would not see.
                used = set(s.words[body : s.partner[body]]) - set(s.words[i:body])
                captures = [f"&{name}" for name in dict.fromkeys(self.in_scope) if name in used]
                if captures and not (s[i + 1] == "&" and s[i + 2] in ("]", ",")):
                    s.insert(s.partner[i], "," * (s[i + 1] != "]") + ",".join(captures))
                self.body(body)
                i = s.partner[body]
            i += 1

    def shared(self, start: int, end: int) -> dict[str, str]:
        """Turns the declaration into a typedef. Returns, by name, the statement that binds each variable."""
        s = self.source
        words = list(s.walk(start, end))
        is_dynamic = any(s[i] == "extern" for i in words)
        s.insert(start, "typedef ")
        for i in words:
            if s[i] in ("__shared__", "extern", "static", "__device__", *_ATTRIBUTES):
                s.drop(i, s.after(i + 1) if s[i] in _ATTRIBUTES else i + 1)
                self.declared.add(i)
        bindings = {}
        for part in s.between_commas(start, end - 1):
            name = max(i for i in s.walk(part.start, part.stop) if s.is_name(i) and s[i] not in _ATTRIBUTES)
            number = next(self.numbers)
            s.replace(name, kind := f"offroad_shared{number}")
            value = (
                f"*({kind}*)::offroad::dynamic_shared()"
                if is_dynamic
                else f"::offroad::shared<{kind}, offroad_key{number}>()"
            )
            bindings[s[name]] = f"auto& {s[name]} = {value};"
            s.insert(end, f"struct offroad_key{number} {{}};")
        return bindings
