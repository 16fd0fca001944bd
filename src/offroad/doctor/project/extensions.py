"""Whether a project's CUDA sources use only what runs on the CPU."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from offroad.doctor.project.finding import NOT_COVERED, SLOW, Finding
from offroad.jit.cuda import build, features
from offroad.jit.cuda.extension import Unit


def verdict() -> tuple[str, str]:
    if why := build.why_not():
        return NOT_COVERED, f"it is built for the CPU, but {why}"
    return SLOW, "it is built for the CPU, where its kernels are far slower than torch"


def of_text(text: str, first_line: int = 1) -> Iterator[Finding]:
    for line, feature in features.scan(text):
        detail = "a kernel that reaches it raises" if feature == features.PTX else "its extension is refused"
        yield Finding(first_line + line - 1, NOT_COVERED, f"CUDA source with {feature}", detail)


def of_folder(sources: list[Path], root: Path) -> Iterator[tuple[Path, Finding]]:
    """One finding for the folder's CUDA files, or one for each feature that they, or what they include, lack."""
    first, *others = sources
    files: dict[Path, bytes] = {}
    for path in (*sources, *sorted(first.parent.glob("*.cpp"))):
        with suppress(OSError, ValueError):
            if path.is_file():
                files |= Unit(
                    path.resolve(), (), (first.parent.parent, first.parent.parent / "include")
                ).files
    lacking = [
        (root / file.relative_to(root.resolve()), finding)
        for file, text in files.items()
        if file.is_relative_to(root.resolve())
        for finding in of_text(text.decode("latin-1"))
    ]
    yield from lacking
    if not lacking:
        status, detail = verdict()
        yield (
            first,
            Finding(
                1, status, "CUDA source" + (f", and {len(others)} more beside it" if others else ""), detail
            ),
        )
