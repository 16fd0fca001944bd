"""The sizes and options of a Mamba language model."""

from dataclasses import dataclass, field
from typing import Any

from offroad.shims.mamba_ssm._versions import also_for_1x

__all__ = ["MambaConfig"]


@dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


MambaConfig.__init__ = also_for_1x(MambaConfig.__init__)  # type: ignore[method-assign]
