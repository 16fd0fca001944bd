"""What offroad stands in for and patches, by name, and the look-up of upstream names among the shims."""

from __future__ import annotations

import os
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# Distribution name: its version, and the top-level modules that it installs.
DISTRIBUTIONS = {
    "flash-attn": ("2.8.3", ("flash_attn", "flash_attn_2_cuda")),
    "flash-attn-3": ("3.0.0", ("flash_attn_interface", "flash_attn_3")),
    "sglang-kernel": ("0.4.10", ("sgl_kernel",)),
    "causal-conv1d": ("1.7.0", ("causal_conv1d", "causal_conv1d_cuda")),
    "fla-core": ("0.6.0", ("fla",)),
    "flash-linear-attention": ("0.6.0", ("fla",)),
    "mamba-ssm": ("2.3.2", ("mamba_ssm", "selective_scan_cuda")),
    "xformers": ("0.0.34", ("xformers",)),
    "sageattention": ("1.0.6", ("sageattention",)),
}
STAND_INS = {module for _, modules in DISTRIBUTIONS.values() for module in modules}

# Compiled module: the package that it comes with. Programs that vendor the Python wrapper import it alone.
EXTENSIONS = {
    "flash_attn_2_cuda": "flash_attn",
    "causal_conv1d_cuda": "causal_conv1d",
    "selective_scan_cuda": "mamba_ssm",
}

# Package: the variables to set while we stand in for it. xformers refuses a flash_attn that it does not know.
SWITCHES = {"flash_attn": ("XFORMERS_IGNORE_FLASH_VERSION_CHECK",)}

VLLM_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
VLLM_FLA = ("vllm.third_party.flash_linear_attention.ops", "vllm.model_executor.layers.fla.ops")  # new, old
VLLM_FLA_KERNELS = {
    "chunk": ("chunk_gated_delta_rule",),
    "fused_recurrent": ("fused_recurrent_gated_delta_rule", "fused_recurrent_gated_delta_rule_packed_decode"),
    "fused_sigmoid_gating": ("fused_sigmoid_gating_delta_rule_update",),
    "fused_gdn_prefill_post_conv": ("fused_post_conv_prep",),
    "l2norm": ("l2norm_fwd",),
    "layernorm_guard": ("LayerNormFn", "layernorm_fn", "rmsnorm_fn"),
    "kda": ("rms_norm_gated",),
}
VLLM_ASCEND_310P = "vllm_ascend._310p.ops.causal_conv1d"
VLLM_ASCEND_NORMS = ("vllm_ascend.ops.layernorm", "vllm_ascend.ops.triton.fla.layernorm_guard")
VLLM_ASCEND_PATCH = "vllm_ascend.patch.worker.patch_triton"
_VLLM = (
    *("vllm.triton_utils", "vllm.ray.ray_env", VLLM_CONV),
    *(f"{package}.{module}" for package in VLLM_FLA for module in VLLM_FLA_KERNELS),
    *(VLLM_ASCEND_310P, *VLLM_ASCEND_NORMS, VLLM_ASCEND_PATCH),
)

_FISH = "sglang_omni.models.fishaudio_s2_pro"
_SGLANG_OMNI = (
    f"{_FISH}.engine_builder",
    *(f"{_FISH}.fish_speech.models.text2semantic.{module}" for module in ("audio_decoder", "modeling")),
)

OMNI_ASCEND = "vllm_omni.platforms.npu.models.step_audio2_token2wav"
# StyleTTS2's own repository has these names, but so may any program.
STYLETTS2_CHECKOUT = ("Modules.istftnet", "Modules.hifigan")
_STEP_AUDIO2 = (
    *(f"cosyvoice2.flow.{module}" for module in ("decoder_dit", "flow_matching")),
    "cosyvoice2.transformer.upsample_encoder_v2",
    *(f"flashcosyvoice.modules.{module}" for module in ("hifigan", "hifigan_components.layers")),
)
_TOKEN2WAV = (
    *_STEP_AUDIO2,
    *(f"stepaudio2.{module}" for module in (*_STEP_AUDIO2, "causal_vocoder.generator")),
    *("vllm_omni.model_executor.models.cosyvoice3.code2wav_core.hifigan", OMNI_ASCEND),
    *("cosyvoice.hifigan.generator", "kokoro.istftnet"),
    *(f"{package}{module}" for package in ("", "styletts2.") for module in STYLETTS2_CHECKOUT),
)

# Module: the offroad module whose `rows` apply once it has loaded.
PATCHED = {
    "torch.nn.modules.linear": "offroad.patches.linear",
    "transformers.utils.import_utils": "offroad.patches.transformers",
    "transformers.modeling_flash_attention_utils": "offroad.patches.transformers",
    "transformers.integrations.flash_attention": "offroad.patches.transformers",
    "transformers.generation.continuous_batching.continuous_api": "offroad.patches.transformers",
    "transformers.modeling_utils": "offroad.patches.transformers",
    "transformers.integrations.hub_kernels": "offroad.patches.transformers_hybrid",
    "diffusers.models.attention": "offroad.patches.diffusers",
    "diffusers.models.attention_processor": "offroad.patches.diffusers",
    **dict.fromkeys(_VLLM, "offroad.patches.vllm"),
    **dict.fromkeys(_SGLANG_OMNI, "offroad.patches.sglang_omni"),
    **dict.fromkeys(_TOKEN2WAV, "offroad.patches.token2wav"),
}

# Module: the offroad module whose `apply` redirects it once it has loaded. torch comes first.
REDIRECTED = {
    "torch": "offroad.redirect.activate",
    "transformers.modeling_utils": "offroad.redirect.activate",
    "triton": "offroad.redirect.triton",
    "runpy": "offroad.redirect.sources",
}

SHIMS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "shims")


def canonical(distribution: str) -> str:
    return "-".join(filter(None, distribution.lower().replace("_", "-").replace(".", "-").split("-")))


def kin(distribution: str) -> list[str]:
    """The distribution, then any other that shares its package."""
    package = DISTRIBUTIONS[distribution][1][0]
    others = (name for name, (_, modules) in DISTRIBUTIONS.items() if modules[0] == package)
    return list(dict.fromkeys((distribution, *others)))


def _current_name(name: str) -> str:
    new, old = VLLM_FLA
    return new + name.removeprefix(old) if name == old or name.startswith(f"{old}.") else name


def shim_file(name: str) -> str | None:
    """The source of the shim for an upstream module name, if there is one."""
    parts = _current_name(name).split(".")
    # A file with a leading underscore is a helper of ours, but a folder may be upstream's.
    if not all(part.isidentifier() for part in parts) or parts[-1].startswith("_"):
        return None
    stem = os.path.join(SHIMS, *parts)
    return next(filter(os.path.isfile, (os.path.join(stem, "__init__.py"), f"{stem}.py")), None)


def shim(name: str) -> ModuleType:
    return import_module(f"offroad.shims.{_current_name(name)}")


def resolve(name: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"resolve takes a dotted name, not {type(name).__name__}")
    parts = name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        module, (head, *rest) = ".".join(parts[:split]), parts[split:]
        if shim_file(module) is None:
            continue
        found: Any = shim(module)
        if head not in getattr(found, "__all__", ()):
            break
        try:
            for attribute in (head, *rest):
                found = getattr(found, attribute)
        except AttributeError:
            break
        return found
    raise LookupError(f"offroad has no implementation of {name!r}")
