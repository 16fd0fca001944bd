"""Rewrites a program's CUDA gates, and lets its exit status and the errors that it catches be seen.

A gate is an `assert`, or an `if` with a branch that only gives up. A question about CUDA in it is
replaced only where "yes" helps to pass, so no gate that passed can fail, and its other checks stay.
"""

import ast
import builtins
import re
import warnings
from collections import Counter
from types import CodeType
from typing import Any

from offroad.redirect import gates, syntax
from offroad.redirect.callers import GATE

_MAY_ASK = re.compile(rb"""is_cuda|cuda\.(is_available|device_count)|["']cuda|torch\.device\(""")
_MAY_BE_TOLD = re.compile(rb"cuda\.(is_available|device_count)")
_INDEX = re.compile(r"(rank|gpu|_id|_idx|index|current_device\(\))$", re.IGNORECASE)
# These are how a module or a test says "carry on without me".
_OPT_OUTS = ("ImportError", "ModuleNotFoundError", "SkipTest", "StopIteration")
# A function may be sent by value to a worker without offroad, where its gates get the true answers.
_PREAMBLE = f"""
try:
    {GATE}
except NameError:
    __import__("builtins").{GATE} = lambda question, it, *_: it.is_cuda if question == "is_cuda" else it
"""
# It goes in a handler, so that what succeeds pays nothing.
_CAUGHT = f"""
try:
    {GATE}("caught", {{}})
except NameError:
    pass
"""
_MAY_BE_THE_DEVICES = {
    "BaseException",
    "Exception",
    "RuntimeError",
    "AssertionError",
    "ValueError",
    "TypeError",
}


def compiled(source: bytes, filename: str) -> CodeType | None:
    """None if the source has no gate."""
    if not _MAY_ASK.search(source):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given this file's warnings already
        try:
            tree = ast.parse(source, filename)
            rewriter = _Rewriter(tree)
            rewriter.run()
            if not (rewriter.changed or _MAY_BE_TOLD.search(source)):
                return None
            rewriter.note_exits()
            if not (rewriter.note_errors() or rewriter.changed):
                return None
            _add_preambles(tree, rewriter.changed)
            code = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError):  # Python reports what is wrong with it
            return None
    setattr(builtins, GATE, gates.answer)  # for good: the code may outlive `uninstall`
    return code


def _add_preambles(tree: ast.Module, lines: set[int]) -> None:
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and any(
            node.lineno <= line <= (node.end_lineno or 0) for line in lines
        ):
            _insert(_PREAMBLE, node.body, int(ast.get_docstring(node) is not None))


def _insert(source: str, block: list[ast.stmt], place: int) -> None:
    [statement], line = ast.parse(source).body, (block[place:] or block)[0].lineno
    for part in ast.walk(statement):
        vars(part).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    block.insert(place, statement)


def gate_lines(tree: ast.Module) -> set[int]:
    """The lines that would be rewritten. The tree is changed."""
    return _Rewriter(tree).run()


def _calls(node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Call) and f".{ast.unparse(node.func)}".endswith(f".{function}")


def _cuda_literal(node: ast.AST) -> str | None:
    """The name in "cuda:0", torch.device("cuda") or ("cuda", "xpu")."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return next(filter(None, map(_cuda_literal, node.elts)), None)
    if isinstance(node, ast.Call) and _calls(node, "torch.device"):
        parts = [str(part.value) if isinstance(part, ast.Constant) else "?" for part in node.args]
        node = ast.Constant(":".join(parts))
    value = node.value if isinstance(node, ast.Constant) else None
    return value if isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value) else None


def _is_device(node: ast.expr) -> bool:
    return "device" in ast.unparse(node).lower() or syntax.last_name(node) == "type"


class _Rewriter:
    def __init__(self, tree: ast.Module) -> None:
        self.nodes = list(ast.walk(tree))
        self.changed: set[int] = set()
        self.error = ""  # what the gate in hand raises
        bound = Counter(
            node.arg if isinstance(node, ast.arg) else node.id
            for node in self.nodes
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        )
        # As in `HAS_CUDA = torch.cuda.is_available()`.
        self.flags = {
            name.id
            for node in self.nodes
            if isinstance(node, ast.Assign) and _calls(node.value, "cuda.is_available")
            for name in node.targets
            if isinstance(name, ast.Name) and bound[name.id] == 1
        }

    def run(self) -> set[int]:
        for node in self.nodes:
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, field, None), list):
                    for i, statement in enumerate(block):
                        self.statement(statement, block[i + 1 : i + 2])
            # Two expressions that can only raise without an accelerator.
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.FloorDiv | ast.Div):
                if _calls(node.right, "cuda.device_count") and not _may_be_text(node.left):
                    node.right = self.ask("count", node.right, True, error="ZeroDivisionError")
            elif isinstance(node, ast.Call) and _calls(node, "torch.device") and len(node.args) == 1:
                text = ast.unparse(node.args[0])
                if text.isdigit() or (_INDEX.search(text) and not text.startswith("*")):
                    node.args[0] = self.ask("indexed", node.args[0], error="RuntimeError")
        return self.changed

    def note_exits(self) -> None:
        """So that a program which fails for want of a GPU can be advised."""
        for node in self.nodes:
            match node:
                case ast.Call(ast.Name("SystemExit" | "exit" | "quit"), [status]) if not isinstance(
                    status, ast.Starred
                ):
                    node.args[0] = self.ask("status", status, error="SystemExit")

    def note_errors(self) -> bool:
        """So that an error which is only read, and not shown, can name its remedy. Says if there was a handler."""
        handlers = [
            node
            for node in self.nodes
            if isinstance(node, ast.ExceptHandler)
            and node.name
            and node.type
            and _MAY_BE_THE_DEVICES.intersection(map(syntax.last_name, ast.walk(node.type)))
        ]
        for handler in handlers:
            _insert(_CAUGHT.format(handler.name), handler.body, 0)
        return bool(handlers)

    def statement(self, node: ast.stmt, following: list[ast.stmt]) -> None:
        if isinstance(node, ast.Assert):
            error, passes_on = "AssertionError", True
        elif isinstance(node, ast.If):
            otherwise = node.orelse or (following if isinstance(node.body[-1], ast.Return) else [])
            if_true, if_false = syntax.raised_by(node.body), syntax.raised_by(otherwise)
            if bool(if_true) == bool(if_false):
                return
            error, passes_on = if_true or if_false or "", bool(if_false)
        else:
            return
        if error not in _OPT_OUTS:
            self.error = error
            node.test = self.condition(node.test, passes_on)

    def ask(self, question: str, subject: ast.expr, *more: Any, error: str = "") -> ast.expr:
        self.changed.add(subject.lineno)
        name, *constants = map(ast.Constant, (question, *more, error or self.error))
        return ast.copy_location(
            ast.Call(ast.Name(GATE, ast.Load()), [name, subject, *constants], []), subject
        )

    def condition(self, node: ast.expr, wanted: bool, decides: bool = True) -> ast.expr:
        """`wanted` is the value of this node that helps the gate to pass. If it `decides`, nothing else can."""
        match node:
            case ast.UnaryOp(op=ast.Not()):
                node.operand = self.condition(node.operand, not wanted, decides)
            case ast.BoolOp():
                needs_all = isinstance(node.op, ast.And) == wanted
                node.values = [
                    self.condition(value, wanted, decides and (needs_all or value is node.values[-1]))
                    for value in node.values
                ]
            case ast.Call(
                func=ast.Name(id="all" | "any"), args=[ast.GeneratorExp() | ast.ListComp() as each]
            ):
                each.elt = self.condition(each.elt, wanted, False)
            case ast.Call(func=ast.Name(id="all" | "any"), args=[ast.List() | ast.Tuple() as listed]):
                listed.elts = [self.condition(item, wanted, False) for item in listed.elts]
            case ast.Compare(ops=[_]):
                self.comparison(node, wanted, decides)
            case _ if not wanted:
                pass
            case ast.Attribute(attr="is_cuda"):
                return self.ask("is_cuda", node.value)
            case ast.Call(func=ast.Attribute(attr="startswith") as method, args=[prefix]):
                if (name := _cuda_literal(prefix)) and _is_device(method.value):
                    method.value = self.ask("device", method.value, name)
            case ast.Name() if node.id in self.flags:
                return self.ask("available", node, decides)
            case _ if _calls(node, "cuda.is_available"):
                return self.ask("available", node, decides)
            case _ if _calls(node, "cuda.device_count"):
                return self.ask("count", node, decides)
        return node

    def comparison(self, node: ast.Compare, wanted: bool, decides: bool) -> None:
        left, op, right = node.left, node.ops[0], node.comparators[0]
        agrees = isinstance(op, ast.Eq | ast.Is | ast.In)
        is_match = agrees or isinstance(op, ast.NotEq | ast.IsNot | ast.NotIn)
        constant = right.value if isinstance(right, ast.Constant) else None
        if is_match and isinstance(constant, bool):
            node.left = self.condition(left, wanted == (agrees == constant), decides)
        elif _calls(left, "cuda.device_count"):
            more_is_true = agrees != (constant == 0) if is_match else isinstance(op, ast.Gt | ast.GtE)
            if more_is_true == wanted:
                # A count of none is enough for `>= 0`, and may be for `>= args.gpus`.
                needs_one = bool(constant) or (constant == 0 and not isinstance(op, ast.GtE | ast.Lt))
                node.left = self.ask("count", left, decides and needs_one)
        elif _calls(right, "cuda.device_count"):
            if (agrees if is_match else isinstance(op, ast.Lt | ast.LtE)) == wanted:
                node.comparators = [self.ask("count", right, False)]
        elif is_match and agrees == wanted:
            if (name := _cuda_literal(right)) and _is_device(left):
                node.left = self.ask("device", left, name)
            elif (name := _cuda_literal(left)) and _is_device(right):
                node.comparators = [self.ask("device", right, name)]


def _may_be_text(node: ast.expr) -> bool:
    """As in `"%d GPUs" % torch.cuda.device_count()`."""
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))
