"""Models of real shapes with random weights, written for transformers and for llama.cpp."""

import copy

import numpy as np
import torch
import transformers


def _config(kind, layers, width, mlp, heads, kv_heads, head_dim, vocabulary, **more):
    return transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, hidden_size=width, intermediate_size=mlp, num_attention_heads=heads,
        num_key_value_heads=kv_heads, head_dim=head_dim, vocab_size=vocabulary, max_position_embeddings=8192,
        tie_word_embeddings=True, eos_token_id=None, **more,
    )  # fmt: skip


def small(kind="llama"):
    return _config(kind, 30, 576, 1536, 9, 3, 64, 49152)


SHAPES = {
    "135M": small,
    "8B": lambda: _config("llama", 4, 4096, 14336, 32, 8, 128, 16384),
    "Qwen3.5": lambda: _config(
        "qwen3_5_text", 8, 1024, 3584, 8, 2, 256, 82944, linear_num_key_heads=16, linear_num_value_heads=16
    ),
    "Experts": lambda: _config(
        "qwen3_moe",
        6,
        2048,
        6144,
        32,
        4,
        128,
        19200,
        num_experts=32,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
}
_ARCHITECTURES = {"llama": "llama", "qwen3_5_text": "qwen35", "qwen3_moe": "qwen3moe"}


def narrowed(config):
    """A model with the same caches, which fills them at a fraction of the cost."""
    narrow = copy.deepcopy(config)
    narrow.hidden_size = narrow.intermediate_size = narrow.moe_intermediate_size = 64
    narrow.num_attention_heads = config.num_key_value_heads
    return narrow


def save_pretrained(config, dtype, folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 22) * 0.02  # drawing every weight would take longer than the benchmark
    for parameter in model.parameters():
        for part in parameter.data.view(-1).split(len(noise) - 1009):
            part.copy_(noise[: len(part)] if parameter.dim() > 1 else noise[: len(part)] + 0.5)
        noise = noise.roll(7919)
    model.save_pretrained(folder)


def _layer(c, index):
    """The shape of each tensor, by llama.cpp's name for it."""
    width, q, kv = c.hidden_size, c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    is_hybrid = c.model_type == "qwen3_5_text"
    shapes = {"attn_norm": (width,), "post_attention_norm" if is_hybrid else "ffn_norm": (width,)}
    if is_hybrid and c.layer_types[index] == "linear_attention":
        heads, size = c.linear_num_value_heads, c.linear_value_head_dim
        shapes |= {
            "attn_qkv": (3 * heads * size, width),
            "attn_gate": (heads * size, width),
            "ssm_norm": (size,),
        }
        shapes |= {"ssm_conv1d": (3 * heads * size, 4), "ssm_out": (width, heads * size)}
        shapes |= {
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads,),
            "ssm_beta": (heads, width),
            "ssm_alpha": (heads, width),
        }
    else:
        shapes |= {"attn_q": (q * (1 + is_hybrid), width), "attn_k": (kv, width), "attn_v": (kv, width)}
        shapes["attn_output"] = width, q
        if c.model_type != "llama":
            shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (c.head_dim,))
    if c.model_type != "qwen3_moe":
        mlp = c.intermediate_size
        return shapes | {"ffn_gate": (mlp, width), "ffn_up": (mlp, width), "ffn_down": (width, mlp)}
    up = c.num_experts, c.moe_intermediate_size, width
    experts = {"ffn_gate_exps": up, "ffn_up_exps": up, "ffn_down_exps": (up[0], up[2], up[1])}
    return shapes | experts | {"ffn_gate_inp": (c.num_experts, width)}


def save_gguf(c, kind, file):
    import gguf

    writer, kind = gguf.GGUFWriter(file, _ARCHITECTURES[c.model_type]), gguf.GGMLQuantizationType[kind]
    fields = {
        "tokenizer_model": "none", "vocab_size": c.vocab_size, "context_length": 8192, "block_count": c.num_hidden_layers,
        "embedding_length": c.hidden_size, "feed_forward_length": c.intermediate_size, "layer_norm_rms_eps": 1e-6,
        "head_count": c.num_attention_heads, "head_count_kv": c.num_key_value_heads, "key_length": c.head_dim,
        "value_length": c.head_dim, "rope_dimension_count": c.head_dim,
    }  # fmt: skip
    if c.model_type == "qwen3_moe":
        fields |= {"expert_count": c.num_experts, "expert_used_count": c.num_experts_per_tok}
        fields["expert_feed_forward_length"] = c.moe_intermediate_size
    if c.model_type == "qwen3_5_text":
        heads, size = c.linear_num_value_heads, c.linear_value_head_dim
        fields |= {"ssm_conv_kernel": 4, "ssm_inner_size": heads * size, "ssm_state_size": size}
        fields |= {"ssm_time_step_rank": heads, "ssm_group_count": c.linear_num_key_heads}
        fields |= {"rope_dimension_count": c.head_dim // 4, "rope_dimension_sections": [11, 11, 10, 0]}
    for name, value in fields.items():
        getattr(writer, f"add_{name}")(value)

    shapes = {"token_embd": (c.vocab_size, c.hidden_size), "output_norm": (c.hidden_size,)}
    for index in range(c.num_hidden_layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in _layer(c, index).items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        key = name if name.endswith((".bias", "ssm_a")) else f"{name}.weight"
        rows = (
            random.standard_normal((min(127, np.prod(shape[:-1], dtype=int)), shape[-1]), np.float32) * 0.02
        )
        if len(shape) == 1 or name.endswith(("conv1d", "gate_inp")):
            shift = -0.5 if name.endswith("ssm_a") else 0.5 * (len(shape) == 1)
            writer.add_tensor(key, np.resize(rows + np.float32(shift), shape))
        else:
            packed = gguf.quantize(rows, kind)
            writer.add_tensor(key, np.resize(packed, (*shape[:-1], packed.shape[-1])), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
