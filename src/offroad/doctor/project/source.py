"""The lines of a Python file or a notebook that need CUDA."""

import ast
import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from offroad.catalog import patched, stand_ins
from offroad.doctor.project import coverage, extensions, files, imports
from offroad.doctor.project.finding import COVERED, MISSING, NOT_COVERED, OPTIONAL, UNKNOWN, Finding
from offroad.redirect import handlers, rewrite, syntax

_WORDS = (
    "cuda",
    "CUDA",
    "triton",
    "nccl",
    "pynvml",
    "pin_memory",
    "device_map",
    "load_in_",
    "torchaudio",
    "torchvision",
    "torch.compile",
    "torch.device",
    "flash_attention_",
)
_MAY_MATTER = re.compile(
    rf"{'|'.join(map(re.escape, _WORDS))}|\b({'|'.join(stand_ins.BY_MODULE)})\b"
    rf"|(import|from|,) +({coverage.CUDA_ONLY.pattern})\b"
    rf"|{coverage.WIDE_TYPES.pattern}"
)
QUANTIZING = "load_in_4bit or load_in_8bit"
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
# A call that is given "cuda": the part of the redirect that deals with it.
_GROUPS = {
    **dict.fromkeys(("autocast", "custom_fwd", "custom_bwd"), "autocast"),
    **dict.fromkeys(("custom_op", "impl", "register_kernel", "Library"), "custom_ops"),
    **dict.fromkeys(("load", "load_file", "safe_open"), "loading"),
    "to": "tensors",
    "init_device_mesh": "distributed",
}


class Examined(NamedTuple):
    findings: list[Finding]
    modules: set[str]  # that it imports
    has_cpu_path: bool


def _patched_as(file: Path) -> str | None:
    dotted = ".".join(file.absolute().with_suffix("").parts)
    modules = (module for names in patched.REPLACING_NAMES.values() for module in names)
    return next((module for module in modules if dotted.endswith(f".{module}")), None)


def examine(file: Path, text: str, known: imports.Known, skipped: list[dict[str, str]]) -> Examined:
    tree = ast.Module([], [])
    for offset, part in files.parts(text):
        if file.suffix == ".ipynb":
            part = re.sub(
                r"(?m)^([ \t]*)[!%](.*\\\n)*.*",
                lambda found: f"{found[1]}pass" + "\n" * found[0].count("\n"),
                part,
            )
        try:
            tree.body += ast.increment_lineno(files.parse(part), offset).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            skipped.append(
                {"file": str(file), "reason": f"read line by line, since it does not parse: {error}"}
            )
            tree.body += _line_by_line(part, offset)
    reader = _Reader(tree, known)
    found, modules = list(reader.import_findings()), {name for _, name in reader.imports}
    for node in reader.nodes:
        if isinstance(node, ast.ImportFrom) and node.level:
            package = "." * node.level + (f"{node.module}." if node.module else "")
            modules.update(package + alias.name for alias in node.names)
    module = _patched_as(file)
    if not (module or _MAY_MATTER.search(text)):
        return Examined(found, modules, False)
    found += reader.findings()
    if module:
        found.append(Finding(1, COVERED, module, "offroad patches this module as it loads"))
    with suppress(RecursionError):
        for line in rewrite.gate_lines(tree):
            if file.suffix == ".ipynb":
                found.append(Finding(line, NOT_COVERED, "a check for CUDA", "in a notebook's cell it fails"))
            else:
                found.append(Finding(line, COVERED, "a check for CUDA", "it passes on the device"))
    return Examined(found, modules, any(map(_has_cpu_path, reader.nodes)))


def _has_cpu_path(node: ast.AST) -> bool:
    """Whether this chooses between CUDA and the CPU."""
    if not (isinstance(node, ast.If | ast.IfExp) and "cuda.is_available" in ast.unparse(node.test)):
        return False
    parts = list(ast.walk(node))
    has_both = bool(node.orelse) or any(_text(part) == "cpu" for part in parts)
    return has_both and not any(isinstance(part, ast.Raise) for part in parts)


def _line_by_line(text: str, offset: int) -> Iterator[ast.stmt]:
    for index, line in enumerate(map(str.strip, text.split("\n")), offset):
        if line.startswith(("import ", "from ")) or _MAY_MATTER.search(line):
            whole = f"{line} pass" if line.endswith(":") else line.removeprefix("@").removesuffix(" import (")
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                whole = whole.replace("from", "import", 1) if line.endswith(" import (") else whole
                yield from ast.increment_lineno(files.parse(whole), index).body


def _text(node: ast.AST) -> str:
    """A string's value, or how an f-string starts."""
    first = node.values[0] if isinstance(node, ast.JoinedStr) and node.values else node
    return first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) else ""


class _Reader:
    def __init__(self, tree: ast.Module, known: imports.Known) -> None:
        self.tree, self.known, self.nodes = tree, known, list(ast.walk(tree))
        self.lacking: list[str] = []
        self.names: dict[str, str] = {}  # a local name: what was imported as it
        self.imports = [(alias, name) for node in self.nodes for alias, name in self.bind(node)]

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def import_guards(self) -> list[handlers.Guard]:
        return [
            guard
            for guard in handlers.guards(self.tree)
            if (handler := guard.handler_of(_IMPORT_ERRORS)) and not syntax.raised_by(handler.body)
        ]

    def is_guarded(self, line: int) -> bool:
        return any(line in guard.lines for guard in self.import_guards)

    def bind(self, node: ast.AST) -> Iterator[tuple[ast.alias, str]]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                self.names[alias.asname or package] = alias.name if alias.asname else package
                yield alias, alias.name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                name = self.names[alias.asname or alias.name] = f"{node.module}.{alias.name}".removesuffix(
                    ".*"
                )
                yield alias, name

    def dotted(self, node: ast.AST) -> str:
        path = []
        while isinstance(node, ast.Attribute):
            path.append(node.attr)
            node = node.value
        head = self.names.get(node.id) if isinstance(node, ast.Name) else None
        return ".".join((head, *reversed(path))) if head else ""

    def verdict(self, name: str) -> coverage.Verdict | None:
        package = name.partition(".")[0]
        is_compiled = package in stand_ins.EXTENSIONS or package.endswith("_cuda")
        if self.known.is_own(package) and not is_compiled:
            if package in stand_ins.BY_MODULE:
                return COVERED, "it is the project's own, and its Python is kept"
            if coverage.CUDA_ONLY.fullmatch(package):
                return None
        return coverage.of_name(name)

    def import_findings(self) -> Iterator[Finding]:
        for alias, name in self.imports:
            package = name.partition(".")[0]
            is_triton = package == "triton" and "inline_asm" not in name
            verdict = self.verdict("triton" if is_triton else name)
            if verdict is None or is_triton:
                verdict = self.known.verdict(package) or verdict
            if verdict:
                status, detail = verdict
                if status in (NOT_COVERED, MISSING, UNKNOWN):
                    self.lacking += [f"{name}."] * (not is_triton)
                    if self.is_guarded(alias.lineno):
                        status, detail = OPTIONAL, f"{detail}; the import is inside a `try`"
                yield Finding(alias.lineno, status, name, detail)

    def findings(self) -> Iterator[Finding]:
        for node in self.nodes:
            if isinstance(node, ast.Attribute) and not isinstance(self.parents[node], ast.Attribute):
                name = self.dotted(node)
                if not name.startswith(tuple(self.lacking)) and (verdict := self.verdict(name)):
                    yield Finding(node.lineno, verdict[0], name, verdict[1])
            elif isinstance(node, ast.Call):
                yield from self.call(node)
            elif isinstance(node, ast.FunctionDef):
                decorators = (
                    each.func if isinstance(each, ast.Call) else each for each in node.decorator_list
                )
                if "triton.jit" in map(self.dotted, decorators):
                    status, detail = coverage.of_triton()
                    yield Finding(node.lineno, status, f"Triton kernel {node.name}", detail)
            elif isinstance(node, ast.Constant | ast.JoinedStr):
                yield from self.string(node)

    def call(self, node: ast.Call) -> Iterator[Finding]:
        name, method = self.dotted(node.func), syntax.last_name(node)
        keywords = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
        if isinstance(node.func, ast.Attribute) and method in ("cuda", "pin_memory"):
            yield _redirected(node.func.end_lineno or node.lineno, f".{method}()", "tensors")
        if method == "from_pretrained" and "device_map" in keywords and self.known.verdict("accelerate"):
            yield Finding(node.lineno, MISSING, "accelerate", "`device_map` needs it")
        if any(getattr(keywords[name], "value", True) for name in keywords if name.startswith("load_in_")):
            yield Finding(node.lineno, COVERED, QUANTIZING, "bitsandbytes runs on the CPU")
            for package in filter(self.known.verdict, ("accelerate", "bitsandbytes")):
                yield Finding(node.lineno, MISSING, package, "4 and 8 bits need it")
        if (pin := keywords.get("pin_memory")) and getattr(pin, "value", True) is not False:
            yield _redirected(pin.lineno, "pin_memory", "tensors")
        is_own = self.known.is_own(name.partition(".")[0])
        for keyword in () if is_own else coverage.unknown_keywords(name, keywords):
            yield Finding(
                node.lineno, NOT_COVERED, f"{name}({keyword}=...)", "offroad's has no such argument"
            )
        if name.startswith("torch.utils.cpp_extension.load") and (
            "cuda_sources" in keywords or any(_text(each).endswith(".cu") for each in ast.walk(node))
        ):
            status, detail = extensions.verdict()
            yield Finding(node.lineno, status, name, detail)
        match self.parents[node]:
            case ast.Assign(targets=[ast.Tuple(elts=[_, _, _, _] as names)]) if (
                name == "flash_attn.bert_padding.unpad_input" and ast.Starred not in map(type, names)
            ):
                detail = "it expects the four values of a version before 2.7"
                yield Finding(node.lineno, COVERED, name, detail, "flash-attn==2.6.3")

    def string(self, node: ast.Constant | ast.JoinedStr) -> Iterator[Finding]:
        text, parent = _text(node), self.parents[node]
        while isinstance(parent, ast.keyword | ast.Tuple | ast.List):
            parent = self.parents[parent]
        if not text or isinstance(parent, ast.JoinedStr):
            return
        method = syntax.last_name(parent) if isinstance(parent, ast.Call) else ""
        if isinstance(parent, ast.Call) and any(keyword.arg == "device_types" for keyword in parent.keywords):
            method = "custom_op"  # under whatever name
        if "__global__" in text:
            yield from extensions.of_text(text, node.lineno)
        elif text == "nccl":
            yield _redirected(node.lineno, '"nccl"', "distributed")
        elif re.fullmatch(r"flash_attention_[23]", text):
            yield Finding(node.lineno, COVERED, f'"{text}"', "transformers gets offroad's attention")
        elif text in stand_ins.BY_MODULE and isinstance(parent, ast.Call) and node in parent.args:
            yield Finding(node.lineno, COVERED, f'{method}("{text}")', "it finds offroad's stand-in")
        elif text == "CUDA" and _GROUPS.get(method) == "custom_ops":
            yield _redirected(node.lineno, f'{method}("CUDA")', "custom_ops")
        elif (
            re.fullmatch(r"cuda(:\d*)?", text)
            and not isinstance(parent, ast.Compare)
            and method != "startswith"
        ):
            what = f'{method}("{text}")' if method else f'"{text}"'
            yield _redirected(node.lineno, what, _GROUPS.get(method, "factories"))


def _redirected(line: int, what: str, group: str) -> Finding:
    status, detail = coverage.redirected(group)
    return Finding(line, status, what, detail)
