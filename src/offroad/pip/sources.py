"""Recognises the packages that get a stand-in wheel, by name or by where a requirement fetches them from."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from offroad.catalog import stand_ins

# By "repository" or "repository#folder": its distribution.
_REPOSITORIES = {
    **{place: record.distribution for record in stand_ins.RECORDS for place in record.repositories},
    **{place: name for record in stand_ins.RECORDS for name, place in record.includes.items() if place},
}
_RELEASE = r"\d+(?:\.\d+)+(?:(?:a|b|rc)\d+)?(?:\.post\d+)?(?:\.dev\d+)?"


class Source(NamedTuple):
    name: str
    version: str | None


def has_stand_in(name: str) -> bool:
    return name in stand_ins.BY_REQUIREMENT


def prefers_real(name: str) -> bool:
    return has_stand_in(name) and stand_ins.BY_REQUIREMENT[name].installs_anywhere


def module_of(name: str) -> str:
    """What to import, to see whether the real one works."""
    record = stand_ins.BY_DISTRIBUTION.get(name)
    return record.package if record else name.replace("-", "_")


def identify(url: str) -> Source | None:
    """What a wheel, an archive or a repository holds, going by its address alone."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    path, fragment = unquote(parts.path).lower().rstrip("/"), parse_qs(parts.fragment)
    if file := re.search(rf"([\w.-]+?)-({_RELEASE})([-+][^/]*)?\.(whl|tar\.gz|zip)$", path, re.ASCII):
        name = stand_ins.canonical(file[1])
        return Source(name, file[2]) if has_stand_in(name) else None
    if "+" in parts.scheme:  # as in git+https
        repository, _, revision = path.partition("@")
    elif "/archive/" in path:
        repository, _, revision = path.partition("/archive/")
    else:
        return None
    tag = re.search(rf"(?:^|/)v?({_RELEASE})(?:\.zip|\.tar\.gz)?$", revision)
    folder = fragment.get("subdirectory", [""])[0].strip("/")
    for place, name in _REPOSITORIES.items():
        known, _, known_folder = place.partition("#")
        if repository.removesuffix(".git").endswith(f"/{known}") and folder == known_folder:
            is_version = not folder and not stand_ins.BY_REQUIREMENT[name].has_dated_tags
            return Source(name, tag[1] if tag and is_version else None)
    return None
