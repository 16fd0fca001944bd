"""What in a project needs CUDA, and whether offroad covers it. The project is read, never run."""

import os
import re
from pathlib import Path
from typing import Any

from offroad.catalog import stand_ins, versions
from offroad.doctor.project import commands, extensions, files, imports, lists, requirements, source
from offroad.doctor.project.finding import COVERED, MISSING, NOT_COVERED, OPTIONAL, SLOW, UNKNOWN, Finding
from offroad.doctor.project.survey import Project
from offroad.pip import forks

Found = list[tuple[Path, Finding]]


def scan(path: Path) -> dict[str, Any]:
    skipped: list[dict[str, str]] = []
    project = Project(root := path if path.is_dir() else path.parent, _readme(root))
    found = _read(path, project, skipped)
    required = (each.name for listed in project.listed.values() for _, each in listed)
    known = imports.Known(project.root, project.sources, required)

    # A name may exist only in the version that the project pins.
    versions.choose(_agreed(found))
    try:
        for file, text in project.sources.items():
            examined = source.examine(file, text, known, skipped)
            found += [(file, finding) for finding in examined.findings]
            project.imported[file] = examined.modules
            project.quantizes |= any(finding.what == source.QUANTIZING for finding in examined.findings)
            if examined.has_cpu_path:
                project.with_cpu_path.add(file)
            if any(finding.detail.startswith(("redirected", "it passes")) for finding in examined.findings):
                project.using_cuda.add(file)
    finally:
        versions.choose({})

    if project.quantizes:
        found = [
            (
                file,
                finding._replace(status=NOT_COVERED)
                if finding.detail == requirements.OLD_BITSANDBYTES
                else finding,
            )
            for file, finding in found
        ]
    found = [(file, _within_fork(file, finding, project.forks)) for file, finding in found]
    is_own = {record.distribution: known.is_own(record.package) for record in stand_ins.RECORDS}
    project.played = {name: version for name, version in _agreed(found).items() if not is_own[name]}
    missing = {finding.what.partition(".")[0] for _, finding in found if finding.status == MISSING}
    project.missing = {imports.SETUPTOOLS if name == "pkg_resources" else name for name in missing}
    project.unbuildable = {
        file.parent
        for file, finding in found
        if file.name == "setup.py" and finding.what.endswith("CUDAExtension")
        if finding.status != SLOW
    }
    rows = [_row(file.relative_to(project.root), finding) for file, finding in sorted(set(found))]
    return {
        "ok": not any(row["status"] in (NOT_COVERED, UNKNOWN) for row in rows),
        "findings": rows,
        "skipped": skipped,
        "commands": commands.suggest(project, None if path.is_dir() else path),
    }


def _readme(root: Path) -> list[str]:
    names = sorted(root.glob("[Rr][Ee][Aa][Dd][Mm][Ee]*"), key=lambda file: (len(file.stem), file))
    texts = (text for file in names[:1] for _, text in files.read(file, []))
    return [line for text in texts for _, line in lists.commands(text)]


def _read(path: Path, project: Project, skipped: list[dict[str, str]]) -> Found:
    found: Found = []
    cuda_sources: dict[Path, list[Path]] = {}
    for file, text in files.read(path, skipped):
        if file.suffix in files.CUDA:
            cuda_sources.setdefault(file.parent, []).append(file)
        elif file.suffix in files.PYTHON:
            project.sources[file] = text
        if file.name == "setup.py" and forks.identify(file.parent):
            project.forks.append(file.parent)
        try:
            entries = lists.read(file, text)
        except ValueError as error:
            skipped.append({"file": str(file), "reason": str(error)})
            continue
        listed = [(entry, requirement) for entry in entries if (requirement := requirements.parse(entry))]
        nested = (re.match(r"(?:-r|--requirement)[\s=]*(.+)", entry.text) for entry in entries)
        project.included[file] = [Path(os.path.normpath(file.parent / each[1])) for each in nested if each]
        if listed or (entries and file.suffix.lower() == ".txt"):
            project.listed[file] = listed
        found += [(file, finding) for each in listed if (finding := requirements.judge(*each))]
    for sources in cuda_sources.values():
        found += extensions.of_folder(sources, project.root)
    return found


def _within_fork(file: Path, finding: Finding, folders: list[Path]) -> Finding:
    fork = next((folder for folder in folders if file.is_relative_to(folder)), None)
    is_its_build = finding.what.startswith("CUDA source") or finding.what.endswith("CUDAExtension")
    if fork is None or (finding.status not in (NOT_COVERED, UNKNOWN) and not is_its_build):
        return finding
    if is_its_build or file == fork / "setup.py":
        return finding._replace(
            status=COVERED, detail="offroad's compiled modules go under this fork's Python"
        )
    if file.relative_to(fork).parts[0] not in stand_ins.BY_MODULE:
        return finding._replace(
            status=OPTIONAL, detail=f"{finding.detail}; it is no part of the fork's package"
        )
    return finding


def _row(file: Path, finding: Finding) -> dict[str, Any]:
    row = {"file": file.as_posix(), **finding._asdict()}
    if file.suffix == ".ipynb":
        row["cell"], row["line"] = divmod(finding.line, files.CELL)
    del row["pin"]
    return row


def _agreed(found: Found) -> dict[str, str]:
    """The versions on which a project's files do not disagree."""
    pins = {finding.pin.partition("==")[::2] for _, finding in found}
    pairs = {pair for pair in pins if pair[0] in stand_ins.BY_DISTRIBUTION}
    names = [name for name, _ in pairs]
    return {name: version for name, version in sorted(pairs) if names.count(name) == 1}
