"""SGLang's kernels: attention, the small layers, and what its CPU engine needs."""

from torch import Tensor, int64, uint32

from offroad.base.errors import InputError
from offroad.ops._murmur import WORD, murmur3
from offroad.shims._operators import Operator, Operators
from offroad.shims.sgl_kernel import elementwise, kvcacheio, speculative
from offroad.shims.sgl_kernel.attention import merge_state_v2
from offroad.shims.sgl_kernel.elementwise import *  # noqa: F403
from offroad.shims.sgl_kernel.kvcacheio import *  # noqa: F403
from offroad.shims.sgl_kernel.sampling import top_k_renorm_prob, top_p_renorm_prob
from offroad.shims.sgl_kernel.speculative import *  # noqa: F403

__version__ = "0.4.10"

__all__ = ["__version__", "merge_state_v2", "top_k_renorm_prob", "top_p_renorm_prob"]
__all__ += elementwise.__all__
__all__ += kvcacheio.__all__
__all__ += speculative.__all__


def _murmur_hash32(seed: Tensor, positions: Tensor, col_indices: Tensor) -> Tensor:
    """The hash of each row's 64-bit seed, its position and each column: the noise of a seeded draw."""
    if seed.dim() != 1 or seed.shape != positions.shape or col_indices.dim() != 1:
        raise InputError("seed and positions must be vectors of one length, and col_indices a vector")
    if any(x.is_floating_point() for x in (seed, positions, col_indices)):
        raise InputError("seed, positions and col_indices must hold integers")
    seeds = seed.to(int64)[:, None]
    words = (seeds, seeds >> 32, positions.to(int64)[:, None], col_indices.to(int64))
    return murmur3(*(word & WORD for word in words)).to(uint32)


# `convert_weight_packed` must stay out: SGLang takes it as the sign that it has all of Intel's AMX kernels.
OPERATORS = Operators(sgl_kernel={"murmur_hash32_cpu": Operator(_murmur_hash32)})
