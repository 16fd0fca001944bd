"""flash_attn's layers, against float64."""

import types
from functools import partial

import pytest
import torch
from support.oracles import attend, close, layer_norm, linear, mha, randomise, rms, visible
from torch import nn
from torch.nn import functional

import offroad


def find(name):
    return offroad.resolve(f"flash_attn.{name}")


MHA, Block, InferenceParams = map(
    find, ("modules.mha.MHA", "modules.block.Block", "utils.generation.InferenceParams")
)

OPTIONS = {
    "plain": {},
    "grouped": {"num_heads_kv": 2, "rotary_emb_dim": 8, "rotary_emb_interleaved": True},
    "xpos": {"rotary_emb_dim": 16, "rotary_emb_scale_base": 8},
    "flash": {"use_flash_attn": True, "rotary_emb_dim": 16, "softmax_scale": 0.4},
    "flash grouped": {"use_flash_attn": True, "num_heads_kv": 1, "rotary_emb_dim": 8},
    "flash xpos": {"use_flash_attn": True, "rotary_emb_dim": 16, "rotary_emb_scale_base": 8},
    "flash window": {"use_flash_attn": True, "window_size": (3, 0), "use_alibi": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("allocated", [False, True])
@torch.no_grad()
def test_cached_decoding_equals_a_full_pass(options, allocated):
    block = randomise(Block(64, partial(MHA, num_heads=4, causal=True, layer_idx=3, **options)))
    x, params, steps = torch.randn(2, 9, 64), InferenceParams(12, 3, batch_size_offset=1), []
    if allocated:
        params.key_value_memory_dict[3] = block.allocate_inference_cache(3, 12).fill_(torch.nan)
    for part in x.split([5, 1, 2, 1], 1):
        steps.append(sum(block(part, mixer_kwargs={"inference_params": params})))
        params.seqlen_offset += part.shape[1]
    close(torch.cat(steps, 1), sum(block(x)))


@torch.no_grad()
def test_a_scale_base_of_zero_is_no_xpos():
    layer, x = randomise(MHA(64, 4, rotary_emb_dim=8)), torch.randn(1, 5, 64)
    older = MHA(64, 4, rotary_emb_dim=8, rotary_emb_scale_base=0)
    older.load_state_dict(layer.state_dict())
    assert torch.equal(older(x), layer(x))


def test_each_sample_decodes_from_its_own_length():
    layer = randomise(MHA(64, 4, causal=True, layer_idx=0, rotary_emb_dim=16, use_flash_attn=True))
    x, params = torch.randn(2, 6, 64), InferenceParams(8, 2)
    layer(x[:, :5], inference_params=params)
    params.seqlen_offset, params.lengths_per_sample = 5, torch.tensor([5, 2], dtype=torch.int32)
    close(layer(x[[0, 1], [5, 2]][:, None], inference_params=params)[:, 0], layer(x)[[0, 1], [5, 2]])


def test_alibi_window_and_packing():
    slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])
    assert find("modules.mha.get_alibi_slopes")(6) == slopes.tolist()
    layer = randomise(MHA(48, 6, 2, causal=True, use_alibi=True, window_size=(3, 0), use_flash_attn=True))
    x, distance = torch.randn(2, 7, 48), (torch.arange(7)[:, None] - torch.arange(7)).abs()
    want = mha(layer, x, 6, keep=visible(7, 7, window=4), bias=-slopes[:, None, None] * distance)
    close(layer(x), want)
    edges = torch.tensor([0, 7, 14], dtype=torch.int32)
    close(layer(x.flatten(0, 1), cu_seqlens=edges, max_seqlen=7), want.flatten(0, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_key_padding_mask(dtype):
    layer, x = randomise(MHA(32, 4, causal=True, dtype=dtype)), torch.randn(2, 6, 32, dtype=dtype)
    kept = torch.tensor([[1, 1, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]]).bool()
    close(layer(x, key_padding_mask=kept), mha(layer, x, 4, keep=visible(6, 6) & kept[:, None, None]))
    q, kv = torch.randn(1, 2, 4, 8, dtype=dtype), torch.randn(1, 6, 2, 2, 8, dtype=dtype)
    got = find("modules.mha.CrossAttention")(causal=True)(q, kv, key_padding_mask=kept[1:])
    close(got, attend(q, kv[:, :3, 0], kv[:, :3, 1], visible(2, 3)))


def test_dwconv_is_causal_and_inner_attention_can_be_replaced():
    layer, x = randomise(MHA(16, 2, dwconv=True)), torch.randn(1, 5, 16)
    del layer.inner_attn
    layer.inner_attn = lambda qkv, key_padding_mask, shift: qkv[:, :, 2] + shift
    padded = functional.pad(linear(layer.Wqkv, x), (0, 0, 2, 0))
    qkv = (padded.unfold(1, 3, 1) * layer.dwconv_qkv.weight[:, 0]).sum(-1) + layer.dwconv_qkv.bias
    close(layer(x, shift=1), linear(layer.out_proj, qkv[..., 32:] + 1))


def test_mha_refuses_what_it_would_get_wrong():
    x, params = torch.randn(1, 3, 16), InferenceParams(2, 1)
    for call, words in (
        (lambda: MHA(16, 3), "does not divide"),
        (lambda: MHA(16, 2, window_size=(1, 0)), "need use_flash_attn"),
        (lambda: MHA(16, 2)(x, x), "need cross_attn"),
        (lambda: MHA(16, 2)(x, key_padding_mask=torch.ones(1, 3)), "must be bool"),
        (
            lambda: MHA(16, 2, use_flash_attn=True)(x, key_padding_mask=x[..., 0] > 0),
            "needs use_flash_attn=False",
        ),
        (lambda: MHA(16, 2)(x, inference_params=params), "layer_idx"),
        (lambda: MHA(16, 2, layer_idx=0)(x, inference_params=params), "do not fit"),
    ):
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(NotImplementedError, match="tensor parallelism"):
        find("modules.mha.ParallelMHA")(16, 2, None)


@pytest.mark.parametrize("fused", [False, True])
def test_post_norm_and_parallel_blocks(fused):
    x, y, residual = torch.randn(3, 2, 5, 64)
    mixer, mlp = (
        partial(MHA, num_heads=2, return_residual=True),
        partial(find("modules.mlp.Mlp"), return_residual=True),
    )

    def feed(block, x):
        return linear(block.mlp.fc2, functional.gelu(linear(block.mlp.fc1, x)))

    block = randomise(
        Block(64, mixer, mlp, prenorm=False, return_residual=True, fused_dropout_add_ln=fused, drop_path1=0.5)
    )
    middle = layer_norm(block.norm1, x + mha(block.mixer, x, 2))
    close(block(x), layer_norm(block.norm2, middle + feed(block, middle)))

    block = randomise(find("modules.block.ParallelBlock")(64, fused_dropout_add_ln=fused))
    total = x + y + residual
    wanted = (
        mha(block.mixer, layer_norm(block.norm1, total), 1),
        feed(block, layer_norm(block.norm2, total)),
        total,
    )
    for got, want in zip(block(x, y, residual), wanted, strict=True):
        close(got, want)


@torch.no_grad()
def test_add_and_norm(backend):
    (x, x1, residual), (weight, weight1), rows = (
        torch.randn(3, 2, 3, 16),
        torch.randn(2, 16),
        torch.rand(2, 3),
    )
    fused = find("ops.triton.layer_norm.rms_norm_fn")
    y, y1, total = fused(
        x, weight, None, residual, x1, weight1, eps=1e-5, prenorm=True, zero_centered_weight=True
    )
    close(total, x + x1 + residual)
    close(y, rms(total, weight + 1))
    close(y1, rms(total, weight1 + 1))
    out, kept = torch.empty_like(x), torch.empty_like(x)
    fused(x, weight, None, eps=1e-5, rowscale=rows, out=out, residual_out=kept)
    close(kept, x * rows[..., None])
    close(out, rms(kept, weight))

    y, total = find("ops.rms_norm.dropout_add_rms_norm")(
        x.half(), None, weight, None, 0, 1e-5, None, weight1, True
    )
    assert y.dtype == total.dtype == torch.float16
    close(y, rms(x * weight1, weight), 2e-3)
    y, none = find("ops.rms_norm.dropout_add_rms_norm_parallel_residual")(
        x, x1, None, weight, None, None, None, 0, 1e-5
    )
    assert none is None
    close(y, rms(x + x1, weight))
    layer = randomise(find("ops.layer_norm.DropoutAddLayerNorm")(16, p=0.5))
    close(layer(x, residual), layer_norm(layer, x + residual))
    for name in ("ops.rms_norm.RMSNorm", "ops.triton.layer_norm.RMSNorm"):
        layer = randomise(find(name)(16))
        close(layer(x), rms(x, layer.weight))


def test_dense_layers_and_embeddings():
    x, ids = torch.randn(2, 3, 8), torch.randint(9, (2, 3))
    layer = randomise(find("modules.mlp.FusedMLP")(8, activation="sqrelu"))
    close(layer(x), linear(layer.fc2, linear(layer.fc1, x).relu() ** 2))
    layer = find("ops.fused_dense.FusedDense")(8, 4, return_residual=True)
    close(layer(x)[0], linear(layer, x))
    layer = find("modules.embedding.GPT2Embeddings")(8, 9, 5, word_embed_proj_dim=4)
    close(
        layer(ids),
        linear(layer.project_in, layer.word_embeddings(ids)) + layer.position_embeddings.weight[:3],
    )
    layer = find("modules.embedding.BertEmbeddings")(8, 9, 0, 2)
    close(layer(ids), layer.word_embeddings(ids) + layer.token_type_embeddings.weight[0])
    layer, images = find("layers.patch_embed.PatchEmbed")((4, 6), 2, embed_dim=8), torch.randn(2, 3, 4, 6)
    close(
        layer(images),
        functional.conv2d(images, layer.proj.weight.view(8, 3, 2, 2), layer.proj.bias, 2).flatten(2).mT,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction):
    logits, labels = torch.randn(4, 7), torch.tensor([3, -100, 0, 6])
    layer = find("losses.cross_entropy.CrossEntropyLoss")(-100, reduction, 0.1, 0.5, 0.01, return_z_loss=True)
    loss, z_loss = layer(logits, labels)
    z = 0.01 * (logits / 2).logsumexp(-1) ** 2 * (labels >= 0)
    close(z_loss, {"mean": z.sum() / 3, "sum": z.sum(), "none": z}[reduction])
    close(
        loss - z_loss, functional.cross_entropy(logits / 2, labels, reduction=reduction, label_smoothing=0.1)
    )


class Model(nn.Module, find("utils.generation.GenerationMixin")):
    def __init__(self):
        super().__init__()
        self.embed, self.head = find("modules.embedding.GPT2Embeddings")(32, 20, 16), nn.Linear(32, 20)
        self.block = Block(32, partial(MHA, num_heads=2, causal=True, layer_idx=0, use_flash_attn=True))

    def forward(self, ids, position_ids=None, inference_params=None, num_last_tokens=0):
        x = sum(
            self.block(self.embed(ids, position_ids), mixer_kwargs={"inference_params": inference_params})
        )
        return types.SimpleNamespace(logits=self.head(x[:, -num_last_tokens:]))


def test_generate():
    model, prompt = randomise(Model()), torch.randint(20, (2, 3))
    result = model.generate(prompt, 9, return_dict_in_generate=True, output_scores=True)
    logits = model(result.sequences.clone()).logits[:, 2:-1]
    close(torch.stack(result["scores"], 1), logits)
    assert torch.equal(result.sequences, torch.cat([prompt, logits.argmax(-1)], 1))
    assert model.generate(prompt[:1], 9, eos_token_id=int(result.sequences[0, 3])).shape == (1, 4)
    teacher = torch.cat([prompt, prompt], 1)
    assert torch.equal(model.generate(prompt, 8, teacher_outputs=teacher)[:, :6], teacher)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({"top_k": 2}, {1, 3}), ({"top_k": 0, "top_p": 0.85}, {1, 3, 0}), ({"top_k": 0, "min_p": 0.5}, {1, 3})],
)
def test_sampling_keeps_the_right_tokens(options, tokens):
    from offroad.shims._generation import sample

    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(500, 4)
    assert set(sample(logits, **options).tolist()) == tokens


@torch.no_grad()
def test_a_block_compiles_whole():
    mixer = partial(MHA, num_heads=4, num_heads_kv=2, causal=True, rotary_emb_dim=8, use_flash_attn=True)
    block, x = randomise(Block(64, mixer, fused_dropout_add_ln=True)), torch.randn(2, 5, 64)
    close(torch.compile(block, fullgraph=True, backend="aot_eager")(x)[0], block(x)[0])
