"""Hub kernels through the real `kernels` and transformers, with the Hub switched off. Runs under `offroad run`."""

import os
import tempfile

import pytest
import torch
import torch.nn.functional as F
from support.checks import Checks
from support.oracles import attend, calls, close, randomise, visible

check = Checks()
IDS = torch.tensor([[0, 0, 5, 9, 2, 7, 11], [4, 8, 3, 3, 12, 6, 1]])
SIZES = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": None}
HEADS = {"intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


def kernel(name):
    from kernels import get_kernel

    return get_kernel(f"kernels-community/{name}", version=1)


def tokens(model):
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return torch.stack(model.generate(IDS, attention_mask=(IDS > 0).long(), **options).logits)


@check
def flash_attention_2_and_3():
    q, k, v = torch.randn(3, 1, 6, 2, 16, device="cuda")
    want, edges = attend(q, k, v, visible(6, 6)), torch.tensor([0, 6], dtype=torch.int32)
    for name in ("flash-attn", "flash-attn2", "flash-attn3"):
        close(kernel(name).flash_attn_func(q, k, v, causal=True), want)
        close(kernel(name).flash_attn_interface.flash_attn_with_kvcache(q, k, v, causal=True), want)
    second, out = kernel("flash-attn2"), torch.empty_like(q)
    assert second.fwd(q, k, v, out, is_causal=True)[0] is out
    close(out, want)
    packed = second.varlen_fwd(q[0], k[0], v[0], edges, edges, max_seqlen_q=6, max_seqlen_k=6, is_causal=True)
    close(packed[0], want[0])
    close(second.fwd_kvcache(q, k, v, seqlens_k=edges[1:], is_causal=True)[0], want)
    # diffusers looks all four up before it runs either of its back ends on this kernel.
    wrapped = [
        getattr(second.flash_attn_interface, f"_wrapped_flash_attn{layout}_{way}")
        for layout in ("", "_varlen")
        for way in ("forward", "backward")
    ]
    close(wrapped[0](q, k, v, 0.0, 0.25, True, -1, -1, 0.0, None, False)[0], want)


@check
def vllms_fork_has_sinks_and_returns_its_lse():
    (q, k, v), sinks, flash = torch.randn(3, 1, 6, 2, 16), torch.randn(2), kernel("vllm-flash-attn3")
    scores = torch.cat(
        [torch.einsum("bqhd,bkhd->bhqk", q, k) / 4, sinks[:, None, None].expand(1, 2, 6, 1)], 3
    )
    want = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3)[..., :6], v)
    results = flash.flash_attn_func(q, k, v, s_aux=sinks)
    close(results[0], want)
    close(results[1], scores.logsumexp(3))
    close(flash.flash_attn_with_kvcache(q, k, v, s_aux=sinks), want)
    close(flash.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2)), attend(q, k, v))


@check
def conv():
    x, weight = torch.randn(2, 4, 7), torch.randn(4, 3)
    close(
        kernel("causal-conv1d").causal_conv1d_fn(x, weight),
        F.conv1d(F.pad(x, (2, 0)), weight[:, None], groups=4),
    )


@check
def models_that_name_a_kernel():
    from transformers import AutoModelForCausalLM, GptOssConfig, MistralConfig

    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    for config, names in (
        (
            MistralConfig(**SIZES, **HEADS, sliding_window=4),
            ("flash-attn2", "flash-attn3@main", "vllm-flash-attn3"),
        ),
        (GptOssConfig(**SIZES, **HEADS, **experts, sliding_window=4), ("vllm-flash-attn3",)),
    ):
        model = randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        want = tokens(model)
        model.save_pretrained(folder := tempfile.mkdtemp(dir="."))
        for name in names:
            before = calls("attention")
            loaded = AutoModelForCausalLM.from_pretrained(
                folder, attn_implementation=f"kernels-community/{name}"
            )
            close(tokens(loaded), want, 1e-4)
            assert calls("attention") > before


@check
def mamba_layers_go_into_a_model():
    from kernels import LayerRepository, Mode, get_kernelized_layers, kernelize, use_kernel_mapping
    from transformers import AutoModelForCausalLM, Mamba2Config, MambaConfig

    mamba = kernel("mamba-ssm")
    assert mamba.ops.triton.ssd_combined.mamba_chunk_scan_combined is mamba.mamba_chunk_scan_combined
    names = [name for name, value in vars(mamba.layers).items() if isinstance(value, type)]
    mapping = {
        name: {"cpu": LayerRepository("kernels-community/mamba-ssm", layer_name=name, version=7)}
        for name in names
    }
    for config in (
        MambaConfig(**SIZES),
        Mamba2Config(**SIZES, num_heads=4, head_dim=16, n_groups=2, chunk_size=4),
    ):
        model = randomise(AutoModelForCausalLM.from_config(config))
        want = tokens(model), model.train()(IDS, use_cache=False).logits
        with use_kernel_mapping(mapping, inherit_mapping=False):
            kernelize(model, device="cpu", mode=Mode.INFERENCE)
        assert len(get_kernelized_layers(model).funcs) == 2 * 5
        close(model(IDS, use_cache=False).logits, want[1], 1e-4)
        close(tokens(model.eval()), want[0], 1e-4)


@check
def the_rest_is_left_to_the_hub():
    from kernels import get_kernel, has_kernel

    assert has_kernel("kernels-community/flash-attn3", version=2)
    with pytest.raises(ValueError, match="offline mode"):
        kernel("activation")
    assert has_kernel("kernels-community/flash-attn3", revision="v1")
    for other in ({"version": 3}, {"revision": "a-branch"}):
        with pytest.raises(ValueError, match="offline mode"):
            get_kernel("kernels-community/flash-attn3", **other)
    with pytest.raises(ValueError, match="not both"):
        get_kernel("kernels-community/flash-attn3", version=1, revision="main")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FileNotFoundError, match="my-build"):
        patch.setenv("LOCAL_KERNELS", "kernels-community/flash-attn3=my-build")
        kernel("flash-attn3")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=scratch)
        os.chdir(scratch)
        torch.manual_seed(0)
        check.print_outcomes()
