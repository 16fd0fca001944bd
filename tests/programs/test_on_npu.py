"""Some of these programs again, with their CUDA requests sent to the emulated npu."""

from support.hosts import run_host

START = """
from support import npu
npu.start()
import offroad
"""
FAESM = """
from faesm.fa_utils import RotaryEmbedding, flash_attn_varlen_qkvpacked_func, unpad

qkv, mask = torch.randn(2, 9, 3, 4, 16), torch.arange(9) < torch.tensor([[9], [5]])
packed, edges, longest, _, pad = unpad(qkv.cuda().flatten(2), mask.cuda())
packed = RotaryEmbedding(16).cuda()(qkv=packed.unflatten(1, (3, 4, 16)), cu_seqlens=edges, max_seqlen=longest)
got = pad(flash_attn_varlen_qkvpacked_func(packed, edges, longest))
q, k, v = qkv.unbind(2)
close(got.cpu(), attend(rotate(q, 16), rotate(k, 16), v, mask[:, None, None]) * mask[..., None, None])
"""
FLASHZOI = """
empty_package("borzoi_pytorch")
from borzoi_pytorch.pytorch_borzoi_transformer import FlashAttention

layer, x = randomise(FlashAttention(dim=384, heads=2)), torch.randn(2, 33, 384)
want = mha(layer.mha, x, 2, dim=128, base=20000.0)
close(layer.cuda()(x.cuda()).cpu(), want)
"""
HYENA = """
from stripedhyena.cache import InferenceParams
from stripedhyena.model import AttentionBlock
from stripedhyena.utils import dotdict

config = dotdict(
    hidden_size=64, num_attention_heads=4, proj_groups=2, eps=1e-5, use_flash_attn=True, use_flash_rmsnorm=True,
    params_dtype=torch.float32, attn_block_dtype=torch.float32, mlp_dtype=torch.float32, model_parallel_size=1,
    use_interpolated_rotary_pos_emb=True, rotary_emb_scaling_factor=4,
)
block, x = randomise(AttentionBlock(config, 0)), torch.randn(2, 9, 64)
total = x + mha(block.inner_mha_cls, rms(x, block.pre_norm.scale), 4, keep=visible(9, 9), dim=16, stretch=4)
want = total + block.mlp(rms(total, block.post_norm.scale).float())
block, params, steps = block.cuda(), InferenceParams(max_seqlen=9, max_batch_size=2), []
for part in x.cuda().split([7, 1, 1], 1):
    steps.append(block(part, params)[0])
    params.seqlen_offset += part.shape[1]
close(torch.cat(steps, 1).cpu(), want)
"""
END = """
ran = {(row["op"], row["device"]): row["count"] for row in offroad.report()["calls"]}
assert ran["attention", "npu"] == calls("attention") == 5 and ran["norm", "npu"] == ran["rotary", "npu"] == 6, ran
"""


def test_faesm_flashzoi_and_stripedhyena(tmp_path):
    run_host(tmp_path, ["faesm", "borzoi", "hyena"], START + FAESM + FLASHZOI + HYENA + END)
