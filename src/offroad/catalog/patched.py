"""Which of offroad's modules act on which outside modules.

Each has a function `apply(name, late)`. It is called as the outside module finishes loading, or with
`late` if that had loaded before offroad started.
"""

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
_VLLM = (
    *("vllm.triton_utils", "vllm.ray.ray_env", VLLM_CONV),
    *(f"{package}.{module}" for package in VLLM_FLA for module in VLLM_FLA_KERNELS),
    "vllm_ascend.ops.layernorm",
)
_VLLM_ASCEND = tuple(f"vllm_ascend.patch.worker.patch_{model}" for model in ("qwen3_next", "qwen3_5"))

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

# By module: its class with a `from_pretrained`.
LOADING_MODELS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
}
# By module: its function that says whether FlashInfer is installed.
ASKING_FOR_FLASHINFER = {
    "diffusers.utils.import_utils": "is_flashinfer_available",
    "vllm.utils.flashinfer": "has_flashinfer",
}
# By module: its class that reads `accelerator=`.
LIGHTNING = {
    **{
        f"{name}.trainer.connectors.accelerator_connector": "_AcceleratorConnector"
        for name in ("pytorch_lightning", "lightning.pytorch")
    },
    **{f"{name}.connector": "_Connector" for name in ("lightning_fabric", "lightning.fabric")},
}

# These are applied again when `install` names another device.
FOLLOWING_THE_DEVICE = {
    "offroad.redirect.sources": ("importlib.machinery", "runpy"),
    "offroad.redirect.activate": ("torch",),
    "offroad.redirect.autocast.reentry": ("torch._dynamo.variables.ctx_manager",),
    "offroad.redirect.operators.optional": (
        "torch.nn.attention.flex_attention",
        "torch.nested._internal.sdpa",
        "torchvision.ops.boxes",
        "torchvision.io.image",
    ),
    "offroad.jit.triton": ("torch", "triton"),
    "offroad.jit.cuda": ("torch.utils.cpp_extension",),
    "offroad.patches.device_maps": tuple(LOADING_MODELS),
}

# These are applied again when `install` turns the speed-ups on or off.
FOLLOWING_THE_SPEEDUPS = {"offroad.speedups.overrides": ("torch",)}

# And this when it changes `weights`.
FOLLOWING_THE_WEIGHTS = {"offroad.speedups.weights": ("torch",)}

# Other modules copy the names that these replace, so it matters whether they come late.
REPLACING_NAMES = {
    "offroad.patches.transformers.flash_attention": (
        "transformers.utils.import_utils",
        "transformers.modeling_flash_attention_utils",
        "transformers.integrations.flash_attention",
        "transformers.generation.continuous_batching.continuous_api",
        "transformers.modeling_utils",
    ),
    "offroad.patches.transformers.hybrid": ("transformers.integrations.hub_kernels",),
    "offroad.patches.transformers.quantization": (
        *("transformers.utils.import_utils", "transformers.utils.quantization_config"),
        *("transformers.integrations.bitsandbytes", "transformers.modeling_utils"),
        *(f"transformers.quantizers.quantizer_bnb_{bits}bit" for bits in (4, 8)),
    ),
    "offroad.patches.bitsandbytes": ("bitsandbytes.functional", "bitsandbytes.autograd._functions"),
    "offroad.patches.diffusers.xformers": (
        "diffusers.models.attention",
        "diffusers.models.attention_processor",
    ),
    "offroad.patches.diffusers.offloading": (
        "diffusers.pipelines.pipeline_utils",
        "diffusers.hooks.group_offloading",
        "diffusers.modular_pipelines.components_manager",
    ),
    "offroad.patches.vllm": _VLLM,
    "offroad.patches.vllm_ascend": _VLLM_ASCEND,
    "offroad.patches.sglang": (
        "sglang.srt.platforms",
        "sglang.srt.utils.common",
        "sglang.srt.distributed.parallel_state",
    ),
    "offroad.patches.sglang_omni": _SGLANG_OMNI,
    "offroad.patches.token2wav": _TOKEN2WAV,
}

ACTING_ON: dict[str, tuple[str, ...]] = {
    **FOLLOWING_THE_DEVICE,
    "offroad.speedups.products.layers": ("torch",),
    **FOLLOWING_THE_SPEEDUPS,
    "offroad.patches.accelerate": (
        "accelerate.utils.modeling",
        "accelerate.big_modeling",
        "accelerate.accelerator",
    ),
    **FOLLOWING_THE_WEIGHTS,
    "offroad.patches.transformers.decoding.entry": (
        "transformers.utils.import_utils",
        "transformers.integrations.flash_attention",
        "transformers.generation.utils",
        "transformers.modeling_utils",
    ),
    "offroad.patches.transformers.warpers": ("transformers.generation.logits_process",),
    "offroad.patches.transformers.stacking": ("transformers.core_model_loading",),
    "offroad.patches.hub_kernels": ("kernels",),
    "offroad.patches.transformers.offloading": ("transformers.cache_utils",),
    "offroad.patches.transformers.pipelines": ("transformers.pipelines.base",),
    "offroad.jit.triton.custom_ops": ("torch.export._trace",),
    "offroad.patches.flashinfer": tuple(ASKING_FOR_FLASHINFER),
    "offroad.patches.lightning": tuple(LIGHTNING),
    "offroad.patches.tvm_ffi": ("tvm_ffi.cpp.extension",),
    "offroad.patches.nvml": ("pynvml",),
    "offroad.patches.torchrun": ("torch.distributed.run",),
    "offroad.patches.torch_family": (
        *("torch.serialization", "torchaudio", "torchaudio._extension.utils"),
        *("torchvision.extension", "torchvision.io"),
    ),
    **REPLACING_NAMES,
}

# By package: our module whose `spec_for` may supply a part of it, where it is not installed.
IF_ABSENT = {"kernels": "offroad.hooks.hub", "triton": "offroad.jit.triton.absent"}

# By a module that the torch family no longer has: the one that now holds its names, if there is one.
MOVED = {
    "torch._six": "",
    "torchaudio.backend": "",
    "torchaudio.backend.common": "offroad.patches.torch_family.audio",
    "torchaudio.backend.soundfile_backend": "offroad.patches.torch_family.audio",
    "torchvision.models.utils": "torchvision._internally_replaced_utils",
    "torchvision.transforms.functional_pil": "torchvision.transforms._functional_pil",
    "torchvision.transforms.functional_tensor": "torchvision.transforms._functional_tensor",
    "triton.ops": "",
    "triton.ops.matmul_perf_model": "",
}

# By outside module: ours that act on it, in order.
ACTORS: dict[str, list[str]] = {}
for _actor, _modules in ACTING_ON.items():
    for _module in _modules:
        ACTORS.setdefault(_module, []).append(_actor)
