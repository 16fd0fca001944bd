"""Joins preprocessed files into one. Torch's headers cost the compiler a dozen seconds for each file it is given."""

import re
from collections import defaultdict

from offroad.jit.cuda.tokens import Source, parts_of

_PRECOMPILED = re.compile(r"^#pragma GCC pch_preprocess.*\n", re.MULTILINE)


def joined(texts: list[str], ours: str) -> str | None:
    """None if a file might then mean something else. A mere clash is left for the compiler to find."""
    sources = [Source(text, ours) for text in texts]
    functions = [_functions(source) for source in sources]
    for source, own in zip(sources, functions, strict=True):
        used = set(source.words)
        defined = {name for name, _, has_body in own if has_body}
        declared = {name for name, _, _ in own}
        for name, file, has_body in (each for others in functions for each in others):
            is_unseen = has_body and file not in source.own_files
            if is_unseen and name in used and (name in defined or name not in declared):
                return None  # its calls could find another file's overload
    seen: dict[str, str] = {}
    kept = []
    for index, (text, source) in enumerate(zip(texts, sources, strict=True)):
        parts = parts_of(_PRECOMPILED.sub("", text))
        contents: dict[str, str] = defaultdict(str)
        for _, file, part in parts:
            contents[file] += "".join(part.split())
        for file in contents.keys() & seen.keys() & source.own_files:
            if contents[file] != seen[file] or not _stands_alone(parts, file):
                return None
        kept += [] if index else _PRECOMPILED.findall(text)
        # Without their flags for entering and leaving, since the files no longer nest.
        kept += [
            re.sub(r'" [12]', '"', marker) + part
            for marker, file, part in parts
            if part.strip() and seen.get(file) != contents[file]
        ]
        seen |= contents
    return "".join(kept)


def _stands_alone(parts: list[tuple[str, str, str]], file: str) -> bool:
    """Whether it is included outside any braces, so that including it again adds nothing."""
    entries = [i for i, (marker, name, _) in enumerate(parts) if name == file and '" 1' in marker]
    before = "".join(part for _, _, part in parts[: max(entries, default=0)])
    return before.count("{") == before.count("}")


def _functions(s: Source) -> list[tuple[str, str, bool]]:
    """The program's, outside any class: the name, the file, and whether this is its definition."""
    found, i = [], 0
    while i < len(s.words):
        if s[i] == "namespace" or s.reads(i, "extern", '"C"', "{"):
            i = next((j for j in s.walk(i) if s[j] in ("{", ";")), i) + 1
            continue
        if s[i] == "(" and s.is_name(i - 1) and not s[i - 1].startswith("__attr") and s.is_own(i):
            end = next((s[j] for j in s.walk(i) if s[j] in ("{", ";")), ";")
            found.append((s[i - 1], s.places[i][0], end == "{"))
        i = s.after(i)
    return found
