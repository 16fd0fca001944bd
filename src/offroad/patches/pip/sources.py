"""Recognises the packages that get a stand-in wheel, by name or by where a requirement fetches them from."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from offroad.hooks import catalog

# These are plain Python and install anywhere. The real ones have more layers, so they come first.
REAL_FIRST = ("fla-core", "flash-linear-attention")

# Other name: the distribution whose stand-in has its functions. Most are folders of flash-attn's csrc/.
_PARTS = {
    **dict.fromkeys(
        ("dropout-layer-norm", "fused-dense-lib", "rotary-emb", "xentropy-cuda-lib"), "flash-attn"
    ),
    "flashattn-hopper": "flash-attn-3",
    "sgl-kernel": "sglang-kernel",
}
# (Repository, folder): its distribution.
_REPOSITORIES = {
    ("flash-attention", ""): "flash-attn",
    ("flash-attention", "hopper"): "flash-attn-3",
    ("flash-attention", "csrc/layer_norm"): "dropout-layer-norm",
    ("flash-attention", "csrc/fused_dense_lib"): "fused-dense-lib",
    ("flash-attention", "csrc/rotary"): "rotary-emb",
    ("flash-attention", "csrc/xentropy"): "xentropy-cuda-lib",
    ("state-spaces/mamba", ""): "mamba-ssm",  # other projects are called mamba too
    **{(name, ""): name for name in ("causal-conv1d", "xformers", "sageattention")},
}
_RELEASE = r"\d+(?:\.\d+)+(?:(?:a|b|rc)\d+)?(?:\.post\d+)?(?:\.dev\d+)?"


class Source(NamedTuple):
    name: str
    version: str | None


def has_stand_in(name: str) -> bool:
    return name in catalog.DISTRIBUTIONS or name in _PARTS


def default_version(name: str) -> str:
    return catalog.DISTRIBUTIONS[_PARTS.get(name, name)][0]


def module_of(name: str) -> str:
    """What to import, to see whether the real one works."""
    return catalog.DISTRIBUTIONS[name][1][0] if name in catalog.DISTRIBUTIONS else name.replace("-", "_")


def identify(url: str) -> Source | None:
    """What a wheel, an archive or a repository holds, going by its address alone."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    path, fragment = unquote(parts.path).lower().rstrip("/"), parse_qs(parts.fragment)
    if file := re.search(rf"([\w.-]+?)-({_RELEASE})([-+][^/]*)?\.(whl|tar\.gz|zip)$", path, re.ASCII):
        name = catalog.canonical(file[1])
        return Source(name, file[2]) if has_stand_in(name) else None
    if "+" in parts.scheme:  # as in git+https
        repository, _, revision = path.partition("@")
    elif "/archive/" in path:
        repository, _, revision = path.partition("/archive/")
    else:
        return None
    tag = re.search(rf"(?:^|/)v?({_RELEASE})(?:\.zip|\.tar\.gz)?$", revision)
    folder = fragment.get("subdirectory", [""])[0].strip("/")
    for (known, known_folder), name in _REPOSITORIES.items():
        if repository.removesuffix(".git").endswith(f"/{known}") and folder == known_folder:
            return Source(name, tag[1] if tag and not folder else None)
    return None
