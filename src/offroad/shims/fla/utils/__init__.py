"""The decorators and facts that programs' own fla-style ops import."""

from offroad.shims.fla.utils import decorators, env, hardware, testing
from offroad.shims.fla.utils.decorators import *  # noqa: F403
from offroad.shims.fla.utils.env import *  # noqa: F403
from offroad.shims.fla.utils.hardware import *  # noqa: F403
from offroad.shims.fla.utils.testing import *  # noqa: F403

# Older releases spell the flags in lower case.
_older = {name.lower(): getattr(hardware, name) for name in hardware.__all__ if name.startswith("IS_")}
globals().update(_older)
use_cuda_graph = False
__getattr__ = hardware.__getattr__

__all__ = ["use_cuda_graph"]
__all__ += [*_older, *decorators.__all__, *env.__all__, *hardware.__all__, *testing.__all__]  # noqa: PLE0604
