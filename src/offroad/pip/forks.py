"""A project's own copy of a package that needs CUDA. Its Python is installed, and its build is never run."""

import ast
import hashlib
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from offroad.catalog import stand_ins, versions
from offroad.pip import wheels

_NOT_INSTALLED = ("tests", "test", "benchmarks", "docs", "examples", "build", "csrc")
_BUILT = (".pyc", ".so", ".pyd")


class Fork(NamedTuple):
    folder: Path
    name: str
    version: str
    requires: list[str]


def identify(folder: Path) -> Fork | None:
    """Only where offroad has the compiled modules that the fork would build."""
    try:
        setup = ast.parse((folder / "setup.py").read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None
    called = {
        ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(setup) if isinstance(node, ast.Call)
    }
    stated = _literals(setup)
    records = [
        record
        for record in stand_ins.RECORDS
        if (record.extensions and (folder / record.package / "__init__.py").is_file())
        or (record.is_compiled and stated.get("name") == record.package)
    ]
    if not records or "CUDAExtension" not in called:
        return None
    record = records[0]
    with suppress(OSError, ValueError):
        stated |= tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig")).get("project", {})
    with suppress(OSError, SyntaxError, ValueError):
        stated = _literals(ast.parse((folder / record.package / "__init__.py").read_bytes())) | stated
    release = re.match(r"\d+(\.\d+)*", str(stated.get("version") or stated.get("__version__")))
    requires = stated.get("dependencies") or stated.get("install_requires") or record.brings
    return Fork(
        folder,
        stand_ins.canonical(str(stated.get("name") or record.distribution)),
        release[0] if release else record.version,
        [str(each) for each in requires] if isinstance(requires, list | tuple) else [],
    )


def _literals(module: ast.Module) -> dict[str, object]:
    """The module's constants, and the arguments of its `setup` that are such."""
    found: dict[str, object] = {}
    named = [
        (ast.unparse(node.targets[0]), node.value) for node in module.body if isinstance(node, ast.Assign)
    ]
    for call in ast.walk(module):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("setup"):
            named += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
    for name, value in named:
        with suppress(ValueError, KeyError, TypeError):
            found[name] = found[value.id] if isinstance(value, ast.Name) else ast.literal_eval(value)
    return found


def make(into: Path, fork: Fork, editable: bool) -> tuple[str, Path]:
    """The wheel and its version, which changes with the fork, so that pip installs it again."""
    if editable:
        files = {f"__editable__.{fork.name}.pth": f"{fork.folder.resolve()}\n".encode()}
    else:
        files = {
            file.relative_to(fork.folder).as_posix(): file.read_bytes()
            for marker in sorted(fork.folder.glob("*/__init__.py"))
            if marker.parent.name not in _NOT_INSTALLED
            for file in sorted(marker.parent.rglob("*"))
            if file.is_file() and file.suffix not in _BUILT
        }
    version = f"{fork.version}+fork{hashlib.sha256(repr((files, fork.requires)).encode()).hexdigest()[:8]}"
    summary = "A project's own copy. `offroad run` supplies its compiled modules."
    return version, wheels.write(into, fork.name, version, summary, fork.requires, versions.FORK_MARK, files)
