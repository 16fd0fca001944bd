"""Real packages over offroad's apex and compiled modules, and libraries that look for apex."""

import sys

import torch
from support.hosts import environment, run_host, script
from support.oracles import close
from support.processes import HOSTS, UPSTREAM, run, write

from offroad.catalog import versions

WHEEL = {f"apex-0.1+offroad.dist-info/{versions.STAND_IN_MARK}": ""}
T5 = """
import sys
sys.modules["kernels"] = None  # the newest transformers brought it, and it needs a newer huggingface_hub
from transformers import T5Config, T5ForConditionalGeneration, Trainer, LongT5Config, LongT5Model
from transformers.models.pix2struct.modeling_pix2struct import Pix2StructTextConfig, Pix2StructTextModel
from transformers.utils import is_apex_available

assert not is_apex_available()
sizes = dict(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0)
ids, results = torch.randint(1, 32, (2, 7)), []
t5 = randomise(T5ForConditionalGeneration(T5Config(**sizes)), 1)
text = randomise(Pix2StructTextModel(Pix2StructTextConfig(32, 16, 8, 32, 2, 2, initializer_range=1)), 1)
results += [t5(ids, decoder_input_ids=ids).logits, t5.generate(ids, max_new_tokens=4) + 1, text(ids, use_cache=False).logits]
results.append(randomise(LongT5Model(LongT5Config(**sizes)), 1)(ids, decoder_input_ids=ids).last_hidden_state)
t5.save_pretrained("t5")
half = T5ForConditionalGeneration.from_pretrained("t5", torch_dtype=torch.float16)  # which keeps `wo` in fp32
results.append(half(ids, decoder_input_ids=ids).logits)
torch.save((type(t5.encoder.final_layer_norm).__name__, results), "results.pt")
"""


def test_t5_and_trainer_give_their_own_answers(tmp_path, monkeypatch):
    # 4.46 is the last here whose Trainer imports apex.amp as it loads. The second folder has requests.
    hosts = ["transformers_4_46", "bitsandbytes"]
    monkeypatch.chdir(write(tmp_path, WHEEL))
    run(sys.executable, script(tmp_path, T5), env=environment(*hosts))
    _, wanted = torch.load("results.pt")
    for first, norm in (("", "T5LayerNorm"), ("import apex.normalization", "FusedRMSNorm")):
        run_host(tmp_path, hosts, first + T5)
        name, results = torch.load("results.pt")
        assert name == norm
        for got, want in zip(results, wanted, strict=True):
            assert got.dtype == want.dtype
            close(got, want, 5e-3 if got.dtype == torch.float16 else 2e-5)


def test_timm_gives_its_own_answers_with_an_apex_that_is_asked_for(tmp_path):
    source = """
        import timm
        from timm.layers import fast_norm

        images, sizes = torch.randn(2, 3, 32, 32), dict(img_size=32, embed_dim=16, depth=2, num_heads=2)
        assert fast_norm.has_apex and fast_norm.has_apex_rmsnorm
        for name, options in (
            ("vit_tiny_patch16_224", sizes | dict(norm_layer="rmsnorm")),
            ("convnext_atto", dict(depths=(1, 1, 1, 1), dims=(8, 8, 8, 8))),
        ):
            timm.layers.set_fast_norm(True)
            model, before = randomise(timm.create_model(name, **options), 1), calls("norm")
            got = model(images)
            assert calls("norm") > before
            fast_norm.has_apex = fast_norm.has_apex_rmsnorm = False
            close(got, model(images), 1e-4)
            fast_norm.has_apex = fast_norm.has_apex_rmsnorm = True
    """
    run_host(tmp_path, ["timm", "companions"], source, "--as", "apex==0.1")


def test_upstreams_python_over_the_compiled_modules(tmp_path):
    """As a project has it that vendors these files."""
    for source, name in (
        (UPSTREAM / "flash/flash_attn", "flash_attn"),
        (HOSTS / "hadamard/fast_hadamard_transform", "fast_hadamard_transform"),
    ):
        (tmp_path / name).symlink_to(source)
    source = """
        import torch.nn.functional as F
        from fast_hadamard_transform import hadamard_transform
        from flash_attn.ops import fused_dense, layer_norm, rms_norm

        for theirs in (hadamard_transform, rms_norm.rms_norm, fused_dense.FusedMLP):
            assert not theirs.__module__.startswith("offroad")
        (x, x1, residual), (weight, bias, scale) = torch.randn(3, 2, 5, 16).cuda(), torch.randn(3, 16).cuda()
        close(hadamard_transform(hadamard_transform(x), 1 / 16), x)
        close(rms_norm.rms_norm(x, weight, 1e-5), rms(x, weight))
        rows = torch.rand(2, 5)
        out, total = layer_norm.dropout_add_layer_norm(x, residual, weight, bias, 0.0, 1e-5, rows, scale, prenorm=True)
        close(total, x * rows[..., None] * scale + residual)
        close(out, F.layer_norm(total, (16,), weight, bias))
        outs = rms_norm.dropout_add_rms_norm_parallel_residual(x, x1, residual, weight, None, scale, None, 0.0, 1e-5)
        close(torch.stack(outs), torch.stack([rms(x + x1 + residual, each) for each in (weight, scale)]))
        first, second = torch.randn(2, 16, 16).cuda()
        out = fused_dense.FusedMLPFunc.apply(x, first, bias, second, scale, "gelu_approx", False, False, 0, 0)
        close(out, F.linear(F.gelu(F.linear(x, first, bias), approximate="tanh"), second, scale))
    """
    run_host(tmp_path, [], source)
