"""One record for each package that needs CUDA. `run`, `pip` and `doctor` all read these."""

from __future__ import annotations


class StandIn:
    """A distribution that offroad stands in for, with the module trees of the same names in `shims/`."""

    def __init__(
        self,
        distribution: str,
        version: str,  # that it plays unless told otherwise
        modules: tuple[str, ...],  # top-level; the first is imported to see whether the real one works
        *,
        # Where it is fetched from, as "repository" or "repository#folder".
        repositories: tuple[str, ...],
        # Its dependencies that need no CUDA. Programs import them without listing them.
        brings: tuple[str, ...],
        # Its compiled top-level modules. A program that vendors the Python wrapper imports one alone.
        extensions: tuple[str, ...] = (),
        # The last release of each older series that has return forms of its own, for a range such as "<2.7".
        older: tuple[str, ...] = (),
        # Other distributions whose functions it has, each with its repository if that is known.
        includes: dict[str, str] | None = None,
        # Subpackages that another distribution installs into its folder.
        guests: tuple[str, ...] = (),
        # Environment variables to set while offroad stands in.
        switches: tuple[str, ...] = (),
        # The real one is plain Python and has more layers, so pip prefers it.
        installs_anywhere: bool = False,
        # It is one compiled module, so Python under its name is a project's own.
        is_compiled: bool = False,
        # Programs look for it to train, so one with its own way without it does not find offroad's.
        only_if_needed: bool = False,
        # Others take its name alone as a sign of parts that offroad lacks, so each import of that is judged anew.
        is_a_sign: bool = False,
        # Its repository's tags are dates, and not versions.
        has_dated_tags: bool = False,
    ) -> None:
        self.distribution, self.version, self.package = distribution, version, modules[0]
        self.modules, self.extensions = (*modules, *extensions), extensions
        self.repositories, self.brings, self.older = repositories, brings, older
        self.includes, self.guests, self.switches = includes or {}, guests, switches
        self.installs_anywhere = installs_anywhere
        self.is_compiled, self.only_if_needed = is_compiled, only_if_needed
        self.is_a_sign, self.has_dated_tags = is_a_sign, has_dated_tags


RECORDS = (
    StandIn(
        "flash-attn",
        "2.8.3",
        ("flash_attn",),
        repositories=("flash-attention",),
        brings=("einops",),
        extensions=("flash_attn_2_cuda",),
        older=("2.7.4.post1", "2.6.3", "2.5.9.post1", "2.4.2", "2.3.6", "1.0.9"),
        guests=("flash_attn.cute",),  # FlashAttention 4
        switches=("XFORMERS_IGNORE_FLASH_VERSION_CHECK",),  # xformers refuses a version that it does not know
    ),
    StandIn(
        "flash-attn-3",
        "3.0.0",
        ("flash_attn_interface", "flash_attn_3"),
        repositories=("flash-attention#hopper",),
        brings=("einops",),
        includes={"flashattn-hopper": ""},
    ),
    StandIn(
        "sglang-kernel",
        "0.4.10",
        ("sgl_kernel",),
        repositories=(),
        brings=(),
        includes={"sgl-kernel": ""},
    ),
    StandIn(
        "flashinfer-python",
        "0.6.18",
        ("flashinfer",),
        repositories=("flashinfer",),
        brings=("einops",),
        includes={"flashinfer": "", "flashinfer-cubin": "", "flashinfer-jit-cache": ""},
        only_if_needed=True,
    ),
    StandIn(
        "causal-conv1d",
        "1.7.0",
        ("causal_conv1d",),
        repositories=("causal-conv1d",),
        brings=(),
        extensions=("causal_conv1d_cuda",),
    ),
    StandIn("fla-core", "0.6.0", ("fla",), repositories=(), brings=("einops",), installs_anywhere=True),
    StandIn(
        "flash-linear-attention",
        "0.6.0",
        ("fla",),
        repositories=(),
        brings=("einops", "transformers"),
        installs_anywhere=True,
    ),
    StandIn(
        "mamba-ssm",
        "2.3.2",
        ("mamba_ssm",),
        repositories=("state-spaces/mamba",),  # other projects are called mamba too
        brings=("einops", "transformers"),
        extensions=("selective_scan_cuda",),
    ),
    StandIn("xformers", "0.0.34", ("xformers",), repositories=("xformers",), brings=()),
    StandIn("sageattention", "1.0.6", ("sageattention",), repositories=("sageattention",), brings=()),
    *(
        StandIn(
            module.replace("_", "-"),
            "0.1",
            (module,),
            repositories=(f"flash-attention#csrc/{folder}",),
            brings=(),
            is_compiled=True,
        )
        for module, folder in (
            ("dropout_layer_norm", "layer_norm"),
            ("fused_dense_lib", "fused_dense_lib"),
            ("rotary_emb", "rotary"),
            ("xentropy_cuda_lib", "xentropy"),
        )
    ),
    StandIn(
        "apex",
        "0.1",
        ("apex",),
        repositories=("nvidia/apex", "rocm/apex"),  # other projects are called apex too
        brings=(),
        extensions=("fast_layer_norm", "fused_dense_cuda", "fused_layer_norm_cuda", "mlp_cuda"),
        includes={"nvidia-apex": ""},
        only_if_needed=True,
        is_a_sign=True,
        has_dated_tags=True,
    ),
    StandIn(
        "fast-hadamard-transform",
        "1.1.0",
        ("fast_hadamard_transform",),
        repositories=("fast-hadamard-transform",),
        brings=(),
        extensions=("fast_hadamard_transform_cuda",),
    ),
)

# By repository on the Hugging Face Hub: its module in `shims/_hub`, the last version whose calls that takes, and
# the branches other than `main` whose calls it takes.
HUB_KERNELS: dict[str, tuple[str, int, tuple[str, ...]]] = {
    "kernels-community/causal-conv1d": ("causal_conv1d", 1, ()),
    "kernels-community/flash-attn": ("flash_attn2", 4, ()),
    "kernels-community/flash-attn2": ("flash_attn2", 4, ()),
    "kernels-community/flash-attn3": ("flash_attn3", 2, ("fake-ops-return-probs",)),
    "kernels-community/mamba-ssm": ("mamba_ssm", 7, ()),
    "kernels-community/vllm-flash-attn3": ("vllm_flash_attn3", 1, ()),
}

# Known to need CUDA, and without a stand-in: regular expressions for a distribution and for its top-level
# module. A name is left out where it says nothing, as `faiss` does not.
WITHOUT_STAND_IN = (
    ("cupy.*", "cupyx?"),
    ("deep-gemm", "deep_gemm"),
    ("faiss-gpu.*", ""),
    ("flash-attn-4", ""),
    ("flash-mla", "flash_mla"),
    ("natten", "natten"),
    ("nvdiffrast", "nvdiffrast"),
    ("nvidia-cutlass.*", "cutlass"),
    ("nvidia-dali.*", ""),
    ("onnxruntime-gpu", ""),
    ("pycuda", "pycuda"),
    ("spconv.*", "spconv"),
    ("torch-(scatter|sparse|cluster)", "torch_(scatter|sparse|cluster)"),
    ("auto-gptq|autoawq.*", "auto_gptq|awq"),
    ("torchsparse", "torchsparse"),
    ("triton-kernels", "triton_kernels"),
    ("minkowskiengine", "MinkowskiEngine"),
    ("diff-gaussian-rasterization|simple-knn|gsplat", "diff_gaussian_rasterization|simple_knn|gsplat"),
    ("pointnet2-ops|grouped-gemm|deep-ep|exllamav[23]", "pointnet2_ops|grouped_gemm|deep_ep|exllamav[23]"),
    ("tensorrt.*", r"tensorrt\w*"),
    ("tilelang", "tilelang"),
    ("tinycudann", "tinycudann"),
    ("transformer-?engine.*", r"transformer_engine\w*"),
    ("", r"\w+_cuda"),  # compiled extensions
)

BY_DISTRIBUTION = {record.distribution: record for record in RECORDS}
# By any name that pip may be asked for.
BY_REQUIREMENT = {name: record for record in RECORDS for name in (record.distribution, *record.includes)}
# By top-level module. Of two that share one, the first speaks for both.
BY_MODULE = {module: record for record in reversed(RECORDS) for module in record.modules}
# The package that each compiled module comes with.
EXTENSIONS = {module: record.package for record in RECORDS for module in record.extensions}


def canonical(distribution: str) -> str:
    return "-".join(filter(None, distribution.lower().replace("_", "-").replace(".", "-").split("-")))


def sharing(package: str) -> list[str]:
    """The distributions that install this package."""
    return [record.distribution for record in RECORDS if record.package == package]
