"""Every public name of a real package is in its stand-in, or in the docs' list of what is left out."""

import ast
import json
import re
from fnmatch import fnmatchcase

import pytest
from support.processes import HOSTS, OFFROAD, ROOT, UPSTREAM, run

from offroad import shims
from offroad.catalog import stand_ins

# By package: the folder that holds the real one.
PACKAGES = {
    "flash_attn": UPSTREAM / "flash",
    "flash_attn_interface": UPSTREAM / "flash/hopper",
    "causal_conv1d": UPSTREAM / "conv",
    "fast_hadamard_transform": HOSTS / "hadamard",
    "fla": HOSTS / "fla",
    "flashinfer": HOSTS / "flashinfer",
    "mamba_ssm": HOSTS / "mamba_ssm",
    "xformers": HOSTS / "xformers",
    "sageattention": HOSTS / "sageattention",
    "sgl_kernel": UPSTREAM / "sgl_kernel",
}

ASK = """
import importlib, json, sys

importlib.import_module(sys.argv[2])

def has(module, name):
    try:
        found = importlib.import_module(module)
    except ImportError:
        return False
    return not name or hasattr(found, name)

print(json.dumps([pair for pair in json.load(open(sys.argv[1])) if not has(*pair)]))
"""


def top_level(statements):
    for statement in statements:
        if isinstance(statement, ast.If) and re.search("__name__|TYPE_CHECKING", ast.unparse(statement.test)):
            continue
        if isinstance(statement, ast.If | ast.Try):
            yield from top_level([*statement.body, *statement.orelse])
        else:
            yield statement


def public_names(file, package):
    """Its functions and classes, its `__all__`, and what an `__init__` takes from its own package."""
    for statement in top_level(ast.parse(file.read_bytes()).body):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            yield from (x.value for x in ast.walk(statement.value) if isinstance(x, ast.Constant))
        elif isinstance(statement, ast.ImportFrom) and file.name == "__init__.py":
            is_own = statement.level or statement.module.partition(".")[0] == package
            yield from (x.asname or x.name for x in statement.names if is_own and x.name != "*")


def surface(folder, package):
    """(module, "") for each public module, and (module, name) for each of its public names."""
    for file in sorted([*folder.glob(f"{package}.py"), *(folder / package).rglob("*.py")]):
        parts = [part for part in file.relative_to(folder).with_suffix("").parts if part != "__init__"]
        # Most of FlashInfer's million lines lie in folders that are left out whole, and take long to parse.
        if (
            package == "flashinfer"
            and parts[2:]
            and not shims.source_file(folder_name := ".".join(parts[:2]))
        ):
            yield folder_name, ""
        elif all(part.isidentifier() and not part.startswith("_") for part in parts):
            names = {name for name in public_names(file, package) if not name.startswith("_")}
            yield from ((".".join(parts), name) for name in ["", *sorted(names)])


def left_out(package):
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", (ROOT / "docs/left-out.md").read_text(), re.M)
    assert all(reason.strip() for _, reason in rows)
    patterns = [pattern for cell, _ in rows for pattern in re.findall("`(.*?)`", cell)]
    return [pattern for pattern in patterns if pattern.partition(".")[0] == package]


def matches(name, pattern):
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")


@pytest.mark.parametrize("package", PACKAGES)
def test_each_public_name_is_ours_or_listed(package, tmp_path):
    wanted = list(dict.fromkeys(surface(PACKAGES[package], package)))
    assert wanted, "run `make test-hosts`"
    (tmp_path / "names.json").write_text(json.dumps(wanted))
    printed = run(OFFROAD, "run", "-c", ASK, tmp_path / "names.json", package).stdout
    absent = [".".join(filter(None, pair)) for pair in json.loads(printed.splitlines()[-1])]
    patterns = left_out(package)
    unlisted = [name for name in absent if not any(matches(name, pattern) for pattern in patterns)]
    assert not unlisted, "neither ours nor listed:\n" + " ".join(unlisted)
    stale = [pattern for pattern in patterns if not any(matches(name, pattern) for name in absent)]
    assert not stale, f"listed, but not left out: {stale}"


def test_each_stand_in_is_walked():
    """A compiled module has no Python to read, and no Python index has NVIDIA's apex."""
    assert {record.package for record in stand_ins.RECORDS if not record.is_compiled} - {"apex"} <= {
        *PACKAGES
    }
