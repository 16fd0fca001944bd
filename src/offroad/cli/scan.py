"""`offroad doctor PATH`: prints what in a project needs CUDA."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offroad.doctor.project import finding, scan

# What matters most comes last, where a long listing leaves the eye.
_HEADINGS = {
    finding.COVERED: "Covered",
    finding.SLOW: "Covered, but slow",
    finding.MISSING: "To install",
    finding.OPTIONAL: "Not covered, but optional",
    finding.NOT_COVERED: "Not covered",
}


def main(path: str, as_json: bool) -> int:
    if not os.path.exists(path):
        print(f"offroad: {path}: no such file or folder", file=sys.stderr)
        return 2
    result = scan(Path(path))
    try:
        print(
            json.dumps(result, indent=2) if as_json else "\n".join(map(_printable, _lines(result))),
            flush=True,
        )
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _printable(line: str) -> str:
    """A file's name may hold anything, such as a terminal's escape codes."""
    line = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
    encoding = sys.stdout.encoding or "ascii"
    return line.encode(encoding, "backslashreplace").decode(encoding)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    for status, heading in _HEADINGS.items():
        if rows := [row for row in result["findings"] if row["status"] == status]:
            yield f"{heading} ({len(rows)})"
            for row in rows:
                cell = f"cell {row['cell']}:" if "cell" in row else ""
                yield f"  {row['file']}:{cell}{row['line']}  {row['what']}: {row['detail']}"
            yield ""
    if result["skipped"]:
        yield "Not fully read"
        yield from (f"  {row['file']}: {row['reason']}" for row in result["skipped"])
        yield ""
    if not result["findings"]:
        yield "Nothing was found that needs CUDA."
    elif result["ok"]:
        yield "offroad covers all that was found and is required."
    else:
        yield "What is not covered matters only if the program reaches it."
    yield "Try:"
    yield from (f"  {command}" for command in result["commands"])
