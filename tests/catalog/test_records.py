"""Each record is complete, and one record with one folder is all that a stand-in takes."""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from support.processes import ROOT, run, write

import offroad
from offroad import shims
from offroad.catalog import patched, stand_ins, versions
from offroad.ops._selfcheck import Draws
from offroad.shims._trials import trials_of
from offroad.trials import vendor


@pytest.mark.parametrize("record", stand_ins.RECORDS, ids=lambda record: record.distribution)
def test_a_record_is_complete(record):
    names = [record.distribution, *record.includes]
    assert names == list(map(stand_ins.canonical, names))
    for version in (record.version, *record.older):
        assert versions.parse(f"{record.distribution}=={version}") == {record.distribution: version}
    assert all(map(shims.source_file, (*record.modules, *record.guests)))
    trials = trials_of(record.package)
    tried = {name for recipes in trials.recipes.values() for name in recipes}
    assert tried and set(trials.kin.values()) <= tried
    assert all(
        module.partition(".")[0] in record.modules and shims.source_file(module) for module in trials.recipes
    )


def test_every_shim_belongs_to_a_record_or_a_patch():
    trees = {path.stem for path in Path(shims.FOLDER).iterdir() if not path.name.startswith("_")}
    assert trees - {name.partition(".")[0] for name in patched.ACTORS} == set(stand_ins.BY_MODULE)


@pytest.mark.parametrize("actor", patched.ACTING_ON)
def test_every_module_that_is_named_by_a_string_acts(actor):
    assert callable(import_module(actor).apply)
    assert all(actor in patched.ACTORS[module] for module in patched.ACTING_ON[actor])


@pytest.mark.parametrize("package", patched.IF_ABSENT)
def test_what_supplies_an_absent_package_is_asked(package):
    assert package in patched.ACTORS and callable(import_module(patched.IF_ABSENT[package]).spec_for)


RECORD = """RECORDS = (
    StandIn("trial-kernels", "1.2.0", ("trial_kernels",), repositories=("trial-kernels",), brings=()),
"""
FOLDER = {
    "__init__.py": """
        __all__ = KERNELS = ["double"]
        def double(x):
            return x * 2
    """,
    "_trials.py": """
        from offroad.shims._recipes import norm
        from offroad.shims._trials import Trials
        TRIALS = Trials({"trial_kernels": {"double": norm(1, 0)}})
    """,
}
PROGRAM = """
import importlib.metadata, torch, trial_kernels
print(trial_kernels.double(torch.ones(1)).item(), importlib.metadata.version("trial-kernels"))
"""


def test_a_new_stand_in_is_one_folder_and_one_record(tmp_path):
    copy = shutil.copytree(ROOT / "src/offroad", tmp_path / "src/offroad")
    shutil.copy(import_module("offroad._native").__file__, copy)
    write(copy / "shims/trial_kernels", FOLDER)
    records = copy / "catalog/stand_ins.py"
    records.write_text(records.read_text().replace("RECORDS = (\n", RECORD))
    files = {
        "project/main.py": PROGRAM,
        "project/requirements.txt": "git+https://example.invalid/trial-kernels@v1.1.0",
        "real/trial_kernels.py": "def double(x): return x * 3",
        "real/trial_kernels-1.1.0.dist-info/METADATA": "Name: trial-kernels\nVersion: 1.1.0\n",
    }
    write(tmp_path, files)
    # An environment that has the copy in place of offroad.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    [site] = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text("\n".join([str(copy.parent), *filter(None, sys.path)]))
    shutil.copy(ROOT / "src/offroad.pth", site)

    def command(*arguments, **env):
        env["XDG_CACHE_HOME"] = tmp_path / "cache"
        return run(
            tmp_path / "env/bin/python", "-m", "offroad", *arguments, cwd=tmp_path / "project", env=env
        )

    findings = json.loads(command("doctor", ".", "--json").stdout)["findings"]
    assert {(row["file"], row["status"]) for row in findings} == {
        ("main.py", "covered"),
        ("requirements.txt", "covered"),
    }
    command("pip", "install", "--no-index", "-r", "requirements.txt")
    assert command("run", "main.py").stdout == "2.0 1.1.0+offroad\n"
    probed = command("run", "main.py", PYTHONPATH=tmp_path / "real")
    assert probed.stdout.startswith("2.0 ") and "wrong numbers" in probed.stderr
    with pytest.raises(LookupError):
        offroad.resolve("trial_kernels.double")


@pytest.mark.parametrize(
    "package",
    ["apex", "fast_hadamard_transform", *(each.package for each in stand_ins.RECORDS if each.is_compiled)],
)
def test_a_trial_tells_a_working_kernel_from_a_wrong_one(package):
    """No real build of these installs without CUDA, so ours plays both parts."""
    for module, recipes in trials_of(package).recipes.items():
        for name, recipe in recipes.items():
            ours = offroad.resolve(f"{module}.{name}")

            def wrong(first, *rest, ours=ours):
                return ours(first.roll(1, 0), *rest)

            def arguments(recipe=recipe):
                draw = Draws(0)
                draw.plain = True
                return recipe(draw, torch.float32, 0)

            assert vendor._compare(ours, ours, arguments, "cpu", 1e-4) is None
            assert "wrong numbers" in vendor._compare(wrong, ours, arguments, "cpu", 1e-4)
