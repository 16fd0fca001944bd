"""pip, changed at the two points that every requirement passes: where it is made, and where it is found.

pip has no interface for this. Working on its command line instead would miss what dependencies and
builds require, and the versions that they pin.
"""

import functools
import hashlib
import inspect
import os
import sys
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from pip._internal.cli.main import main as pip_main
from pip._internal.index.package_finder import PackageFinder
from pip._internal.models.candidate import InstallationCandidate
from pip._internal.models.link import Link
from pip._internal.req.req_install import InstallRequirement
from pip._internal.utils.misc import redact_auth_from_url
from pip._vendor.packaging.requirements import Requirement

from offroad import probe
from offroad.catalog import installed, stand_ins, versions
from offroad.hooks import boot
from offroad.pip import cpu_builds, forks, overruling, sources, wheels
from offroad.pip.hooking import NEVER, note, replace

# By name: the version and the wheel of each fork that has been asked for.
_forks: dict[str, tuple[str, Path]] = {}


@functools.cache
def _real_works(name: str) -> bool:
    try:
        present = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return False
    if present.read_text(versions.STAND_IN_MARK) is not None:
        return False
    if installed.is_own_copy(present.read_text):
        note(f"{name} {present.version} is a project's own copy, so it is kept")
        return True
    found = probe.importing(sources.module_of(name), afresh=True)
    if not (found.works or found.is_slow):  # slowness is no reason to remove a user's build
        return False
    state = "works" if found.works else "is slow to import"
    note(f"{name} {present.version} is installed and {state}, so it is kept, whatever is asked for")
    return True


def _wheel(folder: Path, name: str, specifier: Any) -> tuple[str, Path] | None:
    version = wheels.version_for(name, specifier)
    return None if version is None else (version, wheels.make(folder, name, version))


def _edit(given: dict[str, Any], folder: Path) -> None:
    """Turns the arguments of an InstallRequirement into a plain request by name."""
    asked, link = given["req"], given.get("link")
    url = link.url if link else asked and asked.url
    source = sources.identify(url) if url else None
    name = stand_ins.canonical(asked.name) if asked else source.name if source else ""
    is_folder = bool(url) and Link(url).is_existing_dir()  # the user's own code, whatever its name
    if is_folder and (fork := forks.identify(Path(Link(url).file_path))):
        return _edit_fork(given, fork, folder)
    if not sources.has_stand_in(name) or sources.prefers_real(name) or is_folder:
        return
    if url and os.path.dirname(Link(url).path) == Link(folder.as_uri()).path:
        return  # pip is fetching a stand-in
    specifier = asked.specifier if asked else ""
    if url:
        specifier = f"=={source.version}" if source and source.version else ""
    marker = given.get("markers") or (asked and asked.marker) or None
    request = Requirement(f"{name}{specifier}")
    if name in _forks and not url:
        return
    if _real_works(name):
        marker = NEVER
    elif url:
        note(
            f"a stand-in for {name} takes the place of {redact_auth_from_url(url)}. "
            "That is not fetched, so any changes that it makes to the package are lost"
        )
    # The package's extras would only bring more that needs CUDA.
    given.update(req=request, markers=marker, link=None, editable=False, extras=())
    given.pop("source_link", None)
    if given.get("hash_options") and (wheel := _wheel(folder, name, request.specifier)):
        given["req"] = Requirement(f"{name}=={wheel[0]}") if url else request
        given["hash_options"] = {"sha256": [hashlib.sha256(wheel[1].read_bytes()).hexdigest()]}


def _edit_fork(given: dict[str, Any], fork: forks.Fork, folder: Path) -> None:
    version, _ = _forks[fork.name] = forks.make(folder, fork, given.get("editable", False))
    note(f"{fork.folder} is installed without its CUDA build, so any changes to its CUDA source are not used")
    marker = given.get("markers") or (given["req"] and given["req"].marker) or None
    request = Requirement(f"{fork.name}=={version}")
    given.update(req=request, markers=marker, link=None, editable=False, extras=())
    given.pop("source_link", None)


def _patch(runner: Path) -> None:
    make, find = InstallRequirement.__init__, PackageFinder.find_best_candidate
    signature = inspect.signature(make)

    def __init__(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        _edit(given, runner.parent)
        make(**given)

    def find_best_candidate(self: Any, project_name: str, specifier: Any = None, hashes: Any = None) -> Any:
        name = stand_ins.canonical(project_name)
        if not (sources.has_stand_in(name) or name in _forks):
            return find(self, project_name, specifier, hashes)
        if sources.prefers_real(name):
            real = find(self, project_name, specifier, hashes)
            if real.best_candidate is not None or _real_works(name):
                return real
        wheel = _forks.get(name) or _wheel(
            runner.parent, name, Requirement(f"{name}{specifier or ''}").specifier
        )
        found = [InstallationCandidate(name, wheel[0], Link(wheel[1].as_uri()))] if wheel else []
        return self.make_candidate_evaluator(project_name, specifier).compute_best_candidate(found)

    replace(InstallRequirement, "__init__", __init__)
    replace(PackageFinder, "find_best_candidate", find_best_candidate)
    # pip starts itself again for a build's requirements, and for --python.
    import_module("pip._internal.build_env")
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("pip.") and "get_runnable_pip" in vars(module):
            replace(module, "get_runnable_pip", lambda: str(runner))


def main(runner: str) -> int:
    """`runner` is the script that called this. The wheels go beside it."""
    boot.uninstall()  # pip, and each build, must see only what is on disk
    _patch(Path(runner))
    overruling.patch()
    cpu_builds.patch()
    return pip_main(sys.argv[1:])
