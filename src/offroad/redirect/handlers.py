"""Reads a `try` to tell a program's own way without CUDA from a handler that only reports a failure."""

import ast
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from offroad.redirect import syntax

_DEVICE = re.compile(r"cuda|gpu|cpu|device|nvml", re.IGNORECASE)
_DEVICE_NAME = re.compile(r"""(?<![a-z.])dev|["']c(uda|pu)""", re.IGNORECASE)
_HOST = re.compile("cpu", re.IGNORECASE)
_MEMORY = re.compile(r"out ?of ?memory|(?<![a-z])oom(?![a-z])", re.IGNORECASE)
_TIDYING = ("exit", "empty_cache", "collect", "flush", "close", "sleep", "input", "destroy_process_group")
_CATCHING = ("suppress", "raises", "assertRaises", "assertRaisesRegex")
# Calls that at most ask about a device, or put something on it.
_PLACING = re.compile(
    r".*cuda.*|nvml.*|get_device_.*|to|device|half|bfloat16|float|eval|zeros|ones|empty|tensor|pin_memory"
    r"|str|int|round|len|range|format|join|decode|strip|lower"
)


class Guard(NamedTuple):
    """A `try`, or a `with` that catches errors."""

    lines: range
    body: list[ast.stmt]
    handlers: list[ast.ExceptHandler]

    def handler_of(
        self, errors: Collection[str], namespace: Mapping[str, object] | None = None
    ) -> ast.ExceptHandler | None:
        names = {*errors, "BaseException", *(() if "SystemExit" in errors else ("Exception",))}
        return next((handler for handler in self.handlers if names & _caught(handler, namespace or {})), None)


def guards(tree: ast.AST) -> Iterator[Guard]:
    """The outer ones come first."""
    nodes = list(ast.walk(tree))
    managers = {
        node.name: part.handlers
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and "contextmanager" in map(syntax.last_name, node.decorator_list)
        for part in node.body
        if isinstance(part, ast.Try) and any(isinstance(each, ast.Yield) for each in ast.walk(part))
    }
    for node in nodes:
        if isinstance(node, ast.Try | ast.TryStar) and node.handlers:
            yield Guard(range(node.lineno, node.handlers[0].lineno), node.body, node.handlers)
        elif isinstance(node, ast.With):
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            for call in (item.context_expr for item in node.items):
                if isinstance(call, ast.Call) and syntax.last_name(call) in _CATCHING:
                    kinds = call.args if syntax.last_name(call) == "suppress" else call.args[:1]
                    kinds = [kind for each in kinds for kind in getattr(each, "elts", [each])]
                    handler = ast.ExceptHandler(ast.Tuple(kinds, ast.Load()), None, [ast.Pass()])
                    yield Guard(lines, node.body, [handler])
                elif syntax.last_name(call) in managers:
                    yield Guard(lines, node.body, managers[syntax.last_name(call)])


def _caught(handler: ast.ExceptHandler, namespace: Mapping[str, object]) -> set[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    names = {syntax.last_name(kind) or "BaseException" for kind in kinds}
    groups = [group for name in names if isinstance(group := namespace.get(name), tuple)]
    return names | {kind.__name__ for group in groups for kind in group if isinstance(kind, type)}


def _mentions(words: re.Pattern[str], block: list[ast.stmt]) -> bool:
    return any(words.search(ast.unparse(statement)) for statement in block)


def names_a_device(block: list[ast.stmt]) -> bool:
    return _mentions(_DEVICE, block)


@functools.cache
def is_for_memory(handler: ast.ExceptHandler) -> bool:
    """Such a handler expects a GPU that is full, and not a machine that has none."""
    tests = [node.test for node in ast.walk(handler) if isinstance(node, ast.If)]
    if any(_MEMORY.search(ast.unparse(test)) for test in tests):
        return True
    return _mentions(_MEMORY, handler.body) and not _mentions(_HOST, handler.body)


def only_places(statements: Iterable[ast.AST], but: int = 0) -> bool:
    """Whether they ask about a device, put things on it and report, with at most `but` other calls."""
    calls = [node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call)]
    others = [
        call
        for call in calls
        if not (syntax.is_report(ast.Expr(call)) or _PLACING.fullmatch(syntax.last_name(call)))
        and not ast.unparse(call.func).startswith(("torch.cuda.", "cuda."))
    ]
    return len(others) <= but


@functools.cache
def only_reports(handler: ast.ExceptHandler, may_set_flags: bool = False) -> bool:
    """Whether it logs or records the error, and at most tidies up and leaves."""

    def reports(statement: ast.stmt) -> bool:
        names = {syntax.last_name(node) for node in ast.walk(statement)}
        if syntax.is_report(statement) or is_tally(statement):
            return True
        if isinstance(statement, ast.With):  # a log file
            return all(map(reports, statement.body))
        return not hasattr(statement, "body") and bool(names & {handler.name, "format_exc"})

    rest = [statement for statement in handler.body if not reports(statement)]
    return len(rest) < len(handler.body) and all(
        is_idle(each) or (may_set_flags and isinstance(each, ast.Assign) and _is_plain(each.value))
        for each in rest
    )


def _is_plain(node: ast.expr | None) -> bool:
    return node is None or isinstance(node, ast.Constant)


def is_tally(statement: ast.stmt) -> bool:
    """As in `failures += 1` and `failed.append(name)`."""
    match statement:
        case ast.AugAssign(op=ast.Add(), value=ast.Constant(1)):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr="append" | "add"), [item])):
            return not any(isinstance(node, ast.Call) for node in ast.walk(item))
    return False


def is_idle(statement: ast.stmt) -> bool:
    """Whether it computes nothing."""
    match statement:
        case ast.Expr(ast.Call(args=arguments) as call):
            if syntax.last_name(call) in _TIDYING:
                return not any(isinstance(argument, ast.Call) for argument in arguments)
            return syntax.is_report(statement) and all(map(_is_plain, arguments))
        case ast.Return(value):
            return _is_plain(value)
    return isinstance(
        statement, ast.Pass | ast.Break | ast.Continue | ast.Import | ast.FunctionDef | ast.ClassDef
    )


def remaining(scope: ast.AST, line: int) -> Iterator[ast.stmt]:
    """The statement of a module or a function that is at this line, and then those that come after it."""
    for field in ("body", "orelse"):
        block = getattr(scope, field, None)
        for i, statement in enumerate(block if isinstance(block, list) else ()):
            if statement.lineno <= line <= statement.end_lineno:
                yield from list(remaining(statement, line)) or [statement]
                yield from block[i + 1 :]  # type: ignore[index]


def returns_a_verdict(guard: Guard) -> bool:
    """As `return True` and `return device` do. A number is rather an exit status."""
    last = guard.body[-1]
    value = last.value if isinstance(last, ast.Return) else None
    value = value.elts[0] if isinstance(value, ast.Tuple) and value.elts else value
    if isinstance(value, ast.Constant):
        return isinstance(value.value, bool | str)
    return bool(_DEVICE_NAME.match(syntax.last_name(value)))


def skips_an_input(guard: Guard, scope: ast.AST) -> bool:
    """Whether it lies in a loop over something else than devices."""
    return any(
        isinstance(node, ast.For)
        and node.lineno <= guard.lines.start <= (node.end_lineno or 0)
        and not _DEVICE_NAME.search(ast.unparse(node.target) + ast.unparse(node.iter))
        for node in ast.walk(scope)
    )


def assigned(handler: ast.ExceptHandler) -> set[str]:
    return {ast.unparse(n) for n in ast.walk(handler) if isinstance(getattr(n, "ctx", None), ast.Store)}


def results(guard: Guard, scope: ast.AST, tree: ast.AST) -> Iterator[str]:
    """The dotted names that the body assigns, and that are read elsewhere before they are assigned again."""
    inside = {node for statement in guard.body for node in ast.walk(statement)}
    named = [node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute)]
    shared = {name for node in ast.walk(scope) if isinstance(node, ast.Global) for name in node.names}
    uses = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.lineno >= guard.lines.stop]
    # A line reads before it assigns.
    uses.sort(key=lambda n: (n.lineno, isinstance(n.ctx, ast.Store)), reverse=True)
    read = shared | {name for name, ctx in {n.id: n.ctx for n in uses}.items() if isinstance(ctx, ast.Load)}
    attributes = {n.attr for n in named if isinstance(n, ast.Attribute) and n not in inside}
    for node in named:
        is_read = node.id in read if isinstance(node, ast.Name) else node.attr in attributes
        if node in inside and isinstance(node.ctx, ast.Store) and is_read:
            yield ast.unparse(node)
