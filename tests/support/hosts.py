"""Runs a few lines against real host programs, under `offroad run`."""

import os
import textwrap

from support.processes import HOSTS, OFFROAD, ROOT, run

PREAMBLE = """\
import torch
from support.oracles import *
torch.manual_seed(0)
torch.set_grad_enabled(False)
"""


def script(folder, source):
    (folder / "program.py").write_text(PREAMBLE + textwrap.dedent(source))
    return folder / "program.py"


def environment(*packages):
    """Each package is the name of a host, or a folder."""
    folders = [HOSTS / package for package in packages]
    assert all(folder.is_dir() for folder in folders), "run `make test-hosts`"
    return {"PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT / "tests"]))}


def run_host(folder, packages, source, *options):
    return run(OFFROAD, "run", *options, script(folder, source), env=environment(*packages))
