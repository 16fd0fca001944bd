"""The version of an upstream package that offroad plays.

It is that of a real package that works, else the one given with `--as`, else that of a stand-in wheel.
"""

from __future__ import annotations

import os
import sys

from offroad.catalog import stand_ins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# A file in the dist-info folder of each wheel that `offroad pip` makes.
STAND_IN_MARK = "offroad-stand-in"
FORK_MARK = "offroad-fork"

_VERSION = r"(\d+(?:\.\d+)*)((?:a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(?:\+[a-z0-9.]+)?"

_asked: dict[str, str] = {}
_real: dict[str, str] = {}
_played: dict[str, str] = {}
_answers: dict[tuple[str, tuple[int, ...]], bool] = {}


def text(distribution: str) -> str:
    """Such as "2.8.3+offroad", for `__version__`."""
    if distribution not in _played:
        record = stand_ins.BY_DISTRIBUTION[distribution]
        kin = (distribution, *stand_ins.sharing(record.package))
        known = (source(name) for source in (_real.get, _asked.get, _pinned) for name in kin)
        version = next(filter(None, known), record.version)
        _played[distribution] = f"{version.partition('+')[0]}+offroad"
    return _played[distribution]


def is_before(distribution: str, *release: int) -> bool:
    """Whether the version played is older than `release`. 3.0.0b1 is older than 3.0."""
    answer = _answers.get((distribution, release))
    if answer is None:
        numbers, pre, post, dev = _parts(text(distribution)) or ("0", "", "", "")
        played = [int(number) for number in numbers.split(".")]
        ours, theirs = played + [0] * len(release), [*release] + [0] * len(played)
        answer = ours < theirs or (ours == theirs and bool(pre or (dev and not post)))
        _answers[distribution, release] = answer
    return answer


text._dynamo_marked_constant = is_before._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_asked_for(distribution: str) -> bool:
    """Whether the user has named it, with `--as` or by installing its stand-in wheel."""
    names = (distribution, *stand_ins.BY_DISTRIBUTION[distribution].includes)
    return distribution in _asked or any(map(_pinned, names))


def parse(requests: str | Iterable[str]) -> dict[str, str]:
    """Check the values of `--as`."""
    chosen: dict[str, str] = {}
    for request in requests.split(",") if isinstance(requests, str) else requests:
        name, _, version = (part.strip() for part in str(request).lower().partition("=="))
        if _parts(version) is None:
            raise ValueError(f"--as (as_) takes PACKAGE==VERSION, such as flash-attn==2.6.3, not {request!r}")
        name = stand_ins.canonical(name)
        if name not in stand_ins.BY_DISTRIBUTION:
            raise ValueError(
                f"--as (as_) takes a package that offroad stands in for, not {name!r}: "
                + ", ".join(stand_ins.BY_DISTRIBUTION)
            )
        if chosen.setdefault(name, version) != version:
            raise ValueError(f"--as (as_) names two versions of {name}: {chosen[name]} and {version}")
    return chosen


def choose(asked: dict[str, str]) -> None:
    _asked.clear()
    _asked.update(asked)
    forget()


def follow_real(module: str, version: object) -> None:
    """Our kernels within a real package must return what the rest of that package expects."""
    if not isinstance(version, str) or _parts(version) is None:
        return
    for name in stand_ins.sharing(module):
        _real[name] = version
        if _asked.get(name, version).partition("+")[0] != version.partition("+")[0]:
            import warnings

            message = f"offroad cannot play {name}=={_asked[name]}: the real {version} works, and is kept"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    forget()


def forget(real: bool = False) -> None:
    _played.clear()
    _answers.clear()
    if real:
        _real.clear()


def _parts(version: str) -> tuple[str, ...] | None:
    import re  # not at interpreter start

    match = re.fullmatch(_VERSION, version, re.ASCII)
    return match.groups("") if match else None


def _pinned(distribution: str) -> str | None:
    prefix = f"{distribution.replace('-', '_')}-"
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")
        except (OSError, TypeError):
            continue
        for entry in entries:
            if entry.startswith(prefix) and os.path.exists(os.path.join(folder, entry, STAND_IN_MARK)):
                return entry.removeprefix(prefix).removesuffix(".dist-info")
    return None
