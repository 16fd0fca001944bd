"""vllm-ascend's real Qwen layers on the emulated 310P, against transformers' in float64.

vLLM builds each layer and each step's metadata, and vllm-ascend patches them as its worker does. The vendor's
packages are mocked, so a call of one of their operators gives no tensor.
"""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from support import npu

import offroad

DRAFTS, WIDTH, NAME = 2, 32, "model.layers.0.linear_attn"
SIZES = {
    "hidden_size": WIDTH, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 64,
}  # fmt: skip
# For each request in a step: its new tokens, and with drafts, how many of its last step's tokens were accepted.
STEPS = {
    "prefill": {0: (70, None), 1: (2, None)},
    "decode beside prefill": {0: (1, None), 1: (3, None), 2: (4, None)},
    "decode": {2: (1, None), 0: (1, None), 1: (1, None)},
    "drafts": {0: (3, 1), 1: (3, 1), 2: (3, 1)},
    "drafts after rejections": {0: (3, 3), 1: (3, 1), 2: (3, 2)},
    "drafts beside prefill": {1: (3, 2), 0: (3, 1), 3: (5, None)},
}


class Vendor(Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torch_npu", "torchair", "acl"):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


def run_vllms_operators(dispatch):
    """They are Python functions, registered for the npu. The emulation would look for a CPU kernel."""

    def through_python(cls, op, types, args=(), kwargs=None):
        if op.namespace == "vllm":
            return op._op_dk(torch._C.DispatchKey.PrivateUse1, *args, **kwargs or {})
        return dispatch(op, types, args, kwargs)

    return classmethod(through_python)


def start_worker():
    """Returns vLLM's configuration."""
    npu.start()
    npu.NpuTensor.__torch_dispatch__ = run_vllms_operators(npu.NpuTensor.__torch_dispatch__)
    npu.refused_dtypes.add(torch.bfloat16)
    sys.meta_path.append(Vendor())
    for name in (
        "Stream",
        "Event",
        "NPUGraph",
        "ExternalEvent",
        "memory_stats",
        "memory_reserved",
        "reset_peak_memory_stats",
    ):
        setattr(torch.npu, name, mock.MagicMock)
    sys.modules["vllm_ascend.patch.worker.patch_npugraph_ex_triton"] = mock.MagicMock()  # it reloads torchair
    sys.modules["vllm_ascend._build_info"] = SimpleNamespace(__device_type__="_310P")
    from vllm.config import CompilationConfig, VllmConfig
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform
    from vllm_ascend import utils

    assert type(current_platform).__name__ == "NPUPlatform"
    parallel_state._TP = SimpleNamespace(world_size=1, rank_in_group=0)
    with mock.patch.object(type(current_platform), "check_and_update_config"):  # it needs a whole model
        config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    config.speculative_config = SimpleNamespace(num_speculative_tokens=DRAFTS, parallel_drafting=False)
    config.compilation_config.cudagraph_mode = import_module("vllm.config").CUDAGraphMode.NONE
    utils.adapt_patch()
    # Of the layers that it registers, only the gated norm: the others are the vendor's operators.
    with mock.patch("vllm.model_executor.custom_op.CustomOp.register_oot") as register:
        utils.register_ascend_customop()
    for call in register.call_args_list:
        if call.kwargs["name"] == "RMSNormGated":
            import_module("vllm.model_executor.custom_op").CustomOp.register_oot(**call.kwargs)
    return config


def randomised(module):
    for weight in module.parameters():
        weight.data.normal_(std=0.3)
    return module.double()


def load(layer, weights):
    assert sorted(dict(layer.named_parameters())) == sorted(weights)
    for name, weight in weights.items():
        owner, _, attribute = name.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, torch.nn.Parameter(weight.float().to("npu"), False))


def linear_attention(config, model):
    """vLLM's layer, and transformers' with the same weights."""
    name = {"qwen3_next": "Qwen3NextGatedDeltaNet", "qwen3_5": "Qwen3_5GatedDeltaNet"}[model]
    sizes = transformers.AutoConfig.for_model(model.replace("3_5", "3_5_text"), **SIZES)
    oracle = randomised(
        getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)(sizes, 0)
    )
    weights = oracle.state_dict()
    if model == "qwen3_5":
        for joined, parts in {"qkvz": ("qkv", "z"), "ba": ("b", "a")}.items():
            weights[f"in_proj_{joined}.weight"] = torch.cat(
                [weights.pop(f"in_proj_{x}.weight") for x in parts]
            )
    layer = getattr(import_module(f"vllm.model_executor.models.{model}"), name)(
        sizes, speculative_config=config.speculative_config, prefix=NAME
    )
    load(layer, weights)
    config.model_config = SimpleNamespace(hf_text_config=sizes)
    # What an earlier request left in a slot must not count.
    layer.kv_cache = [[torch.randn(4 * (DRAFTS + 1), *shape).to("npu") for shape in layer.get_state_shape()]]
    return layer, oracle


def metadata(builder, step, histories):
    from vllm.v1.attention.backends.utils import CommonAttentionMetadata

    def integers(values):
        return torch.tensor(list(values), dtype=torch.int32)

    counts, accepted = zip(*step.values(), strict=True)
    edges, lengths = integers(accumulate(counts, initial=0)), integers(len(histories[each]) for each in step)
    slots = integers(range(each * (DRAFTS + 1), (each + 1) * (DRAFTS + 1)) for each in step)
    common = CommonAttentionMetadata(
        query_start_loc=edges.to("npu"), query_start_loc_cpu=edges, seq_lens=lengths.to("npu"), num_reqs=len(step),
        num_actual_tokens=sum(counts), max_query_len=max(counts), max_seq_len=int(lengths.max()),
        block_table_tensor=slots.to("npu"), slot_mapping=None, _seq_lens_cpu=lengths,
        _num_computed_tokens_cpu=lengths - integers(counts),
    )  # fmt: skip
    drafts = integers(-1 if kept is None else count - 1 for count, kept in step.values())
    return builder.build(0, common, integers(kept or 1 for kept in accepted).to("npu"), drafts)


def check_linear_attention(config, model):
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import ForwardContext, override_forward_context
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
    from vllm.v1.kv_cache_interface import MambaSpec

    layer, oracle = linear_attention(config, model)
    spec = MambaSpec(block_size=128, shapes=layer.get_state_shape(), dtypes=(torch.float32,) * 2)
    builder = GDNAttentionMetadataBuilder(spec, [NAME], config, torch.device("npu"))
    histories, drafted = {each: torch.empty(0, WIDTH) for each in range(4)}, {}
    for number, (title, step) in enumerate(STEPS.items()):
        tokens, want = [], []
        for request, (count, accepted) in step.items():
            kept = len(histories[request]) - (drafted.pop(request) - accepted if request in drafted else 0)
            tokens.append(torch.randn(count, WIDTH))
            histories[request] = torch.cat([histories[request][:kept], tokens[-1]])
            want.append(oracle(histories[request][None].double())[0, -count:])
            if accepted:
                drafted[request] = count
        # With graphs on, Qwen3-Next splits its projections through another kernel.
        context = ForwardContext(
            no_compile_layers={NAME: layer}, attn_metadata={NAME: metadata(builder, step, histories)}, slot_mapping={},
            virtual_engine=0, cudagraph_runtime_mode=[CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE][number % 2],
        )  # fmt: skip
        x = torch.cat(tokens).to("npu")
        out = torch.empty_like(x)
        with override_forward_context(context):
            # The layer's own prefill reads its masks back. The other steps are those that a graph captures.
            (layer if "prefill" in title else npu.without_sync(layer))(x, out)
        torch.testing.assert_close({title: out.cpu()}, {title: torch.cat(want).float()}, atol=2e-5, rtol=1e-4)


def check_full_attention():
    """Qwen3.5's other layer, around torch's attention in the place of the vendor's."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs
    from vllm.model_executor.models import qwen3_next

    def attend(q, k, v):
        q, k, v = (x.cpu().unflatten(1, (-1, 64)).transpose(0, 1) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(0, 1).flatten(1).to("npu")

    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 6, 4],
        "mrope_interleaved": True,
    }
    sizes = transformers.AutoConfig.for_model(
        "qwen3_5_text", rope_parameters=rope, attn_implementation="sdpa", **SIZES
    )
    oracle = randomised(theirs.Qwen3_5Attention(sizes, 1))
    weights = oracle.state_dict()
    weights["qkv_proj.weight"] = torch.cat([weights.pop(f"{x}_proj.weight") for x in "qkv"])
    with mock.patch.object(qwen3_next, "Attention", return_value=attend):
        layer = qwen3_next.Qwen3NextAttention(sizes, prefix="model.layers.1.self_attn")
    load(layer, weights)
    layer.rotary_emb.cos_sin_cache = layer.rotary_emb.cos_sin_cache.to("npu")

    x, positions = torch.randn(7, WIDTH), torch.randint(40, (3, 7))
    tables = theirs.Qwen3_5TextRotaryEmbedding(sizes)(x.double(), positions[:, None])
    out = torch.empty_like(x).to("npu")
    layer(positions.to("npu"), out, x.to("npu"))
    torch.testing.assert_close(
        out.cpu(), oracle(x[None].double(), tables, None)[0][0].float(), atol=1e-4, rtol=1e-4
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    configuration = start_worker()
    with import_module("vllm.config").set_current_vllm_config(configuration):
        check_linear_attention(configuration, sys.argv[1])
        if sys.argv[1] == "qwen3_5":
            check_full_attention()
    report = offroad.report()
    assert "drifted" not in [row["status"] for row in report["patches"]]
    assert {"conv1d", "delta_rule"} <= {row["op"] for row in report["calls"] if row["device"] == "npu"}
