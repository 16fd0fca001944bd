"""The patches against the real vLLM, in an environment of its own, and against the source of other releases."""

import os
import textwrap
from pathlib import Path

import pytest
import torch
from support.processes import OFFROAD, ROOT, UPSTREAM, python, run, write

PYTHON = ROOT / "build/vllm-env/bin/python"
LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": 1,
    "VLLM_CPU_KVCACHE_SPACE": 1,
}
LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
CHECKS = f"""
import importlib, pkgutil, sys, offroad
from support import golden

def check_layer():
    layer = importlib.import_module("{LAYER}")
    held = {{
        name.removeprefix("fla_"): getattr(layer, name)
        for name in (
            "causal_conv1d_fn", "causal_conv1d_update", "fla_chunk_gated_delta_rule", "fused_post_conv_prep", "l2norm_fwd",
            "fused_recurrent_gated_delta_rule_packed_decode", "fused_sigmoid_gating_delta_rule_update",
        )
    }}
    assert all(function.__module__.startswith("offroad.") for function in held.values())
    paths = [path for path in golden.cases("recurrent") if path.name.startswith("vllm")]
    for path in paths:
        golden.check(path, find=lambda name: held.get(name.rpartition(".")[2]) or pkgutil.resolve_name(name))
    assert len(paths) == 29 and "drifted" not in [row["status"] for row in offroad.report()["patches"]]
    assert {{row["backend"] for row in offroad.report()["calls"]}} == {{"native"}}
    return layer
"""


def in_vllm(tmp_path, source, *hosting, paths=("vllm",), env=None):
    write(tmp_path, {"checks.py": CHECKS, "program.py": source})
    search = os.pathsep.join(map(str, [tmp_path, ROOT / "tests", *(UPSTREAM / path for path in paths)]))
    return run(*hosting, PYTHON, "program.py", cwd=tmp_path, env=LOCAL | {"PYTHONPATH": search} | (env or {}))


def test_the_qwen_layer_holds_our_functions(tmp_path):
    source = """
        import checks, torch
        checks.check_layer()
        from vllm.ray.ray_env import get_env_vars_to_copy
        from vllm.triton_utils import triton
        assert [triton.next_power_of_2(n) for n in (0, 1, 5, 8)] == [1, 1, 8, 8]
        assert "OFFROAD_ACTIVE" in get_env_vars_to_copy()
    """
    in_vllm(tmp_path, source, OFFROAD, "run")


def test_the_plugin_is_gated_and_reaches_names_already_imported(tmp_path):
    source = f"""
        import os, checks, offroad, vllm.plugins, {LAYER} as layer
        from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d as cpu
        originals = dict(vars(layer))

        def load():
            vllm.plugins.plugins_loaded = False
            vllm.plugins.load_general_plugins()

        load()
        assert offroad.report()["patches"] == []
        os.environ["OFFROAD_ACTIVE"] = "1"  # as Ray sets it, in a worker that has already started
        load(), load()
        checks.check_layer()
        assert cpu.causal_conv1d_update_cpu is originals["causal_conv1d_update"]
        offroad.uninstall()
        assert all(getattr(layer, name) is value for name, value in originals.items())
        ours = offroad.resolve("vllm.third_party.flash_linear_attention.ops.fused_post_conv_prep")
        assert ours.__module__.startswith("offroad")
    """
    in_vllm(tmp_path, source)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512",
    reason="vllm-cpu's engine is known to run only on AVX-512",
)
def test_an_engine_still_generates_transformers_tokens(tmp_path):
    """On the CPU the layer mostly takes a path of its own, so this shows only that the patches do no harm."""
    source = """
        import torch, transformers, vllm

        if __name__ == "__main__":
            config = transformers.Qwen3NextConfig(
                vocab_size=256, hidden_size=64, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"],
                num_attention_heads=2, num_key_value_heads=1, head_dim=64, linear_num_key_heads=2, linear_num_value_heads=4,
                num_experts=2, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=64,
                initializer_range=0.2,
            )
            torch.manual_seed(0)
            model, ids = transformers.AutoModelForCausalLM.from_config(config).bfloat16(), list(range(5, 25))
            model.save_pretrained("model")
            engine = vllm.LLM("model", skip_tokenizer_init=True, enforce_eager=True, max_model_len=128, max_num_seqs=2)
            sampling = vllm.SamplingParams(temperature=0, max_tokens=6, detokenize=False)
            tokens = list(engine.generate({"prompt_token_ids": ids}, sampling)[0].outputs[0].token_ids)
            logits = model.float()(torch.tensor([ids + tokens])).logits[0, 19:-1]
            # bf16 may settle a near tie the other way; a wrong state would miss by several units.
            assert (logits.amax(1) - logits[range(6), tokens]).max() < 0.3
    """
    in_vllm(tmp_path, source, OFFROAD, "run")


def skeleton(folder, release, triton=False, device="cpu"):
    """A release's real kernel modules, under packages emptied of all that needs its other dependencies."""
    root = UPSTREAM / release / "vllm"
    packages = [
        "model_executor",
        "model_executor/layers",
        "model_executor/layers/mamba",
        "v1",
        "v1/attention",
    ]
    files = {f"vllm/{name}/__init__.py": f"__path__.append({str(root / name)!r})" for name in packages}
    files["vllm/__init__.py"] = f"__path__.append({str(root)!r})\nfrom ._version import __version__"
    files["vllm/platforms.py"] = f"""
        from unittest.mock import MagicMock
        current_platform = MagicMock(device_type="{device}", is_cpu=lambda: False, is_cuda_alike=lambda: False)
    """
    files["vllm/triton_utils.py"] = f"""
        from unittest.mock import MagicMock
        tl, tldevice, triton, HAS_TRITON = MagicMock(), MagicMock(), MagicMock(), {triton}
        triton.runtime.driver.active.get_current_target().backend = "cpu"
    """
    files["vllm/v1/attention/backends/__init__.py"] = ""
    files["vllm/v1/attention/backends/utils.py"] = "PAD_SLOT_ID, NULL_BLOCK_ID = -1, 0"
    files["vllm/utils/__init__.py"] = ""
    files["vllm/utils/math_utils.py"] = "cdiv = next_power_of_2 = None"
    return write(folder, files)


OLD = """
import torch, offroad
from vllm.model_executor.layers.fla import ops
from vllm.model_executor.layers.mamba.ops import causal_conv1d as conv
statuses = {row["target"].rpartition(".")[2]: row["status"] for row in offroad.report()["patches"]}
"""


def hosted_in(folder, source, *options, more=()):
    env = {"PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT / "tests", *more]))}
    run(
        OFFROAD,
        "run",
        *options,
        "python",
        "-c",
        OLD + textwrap.dedent(source),
        env=env | {"PATH": os.path.dirname(OFFROAD)},
    )


def test_0_15_has_a_real_slot_0_and_key_first_states(tmp_path):
    source = """
        x, weight, state = torch.ones(2, 8), torch.ones(8, 4), torch.zeros(3, 8, 3)
        conv.causal_conv1d_update(x, state, weight, None, None, torch.tensor([0, 2]), None, None, -1, 2)
        assert state.sum((1, 2)).tolist() == [8, 0, 0]

        q, v, g = torch.randn(1, 1, 2, 16), torch.randn(1, 1, 2, 8), -torch.rand(1, 1, 2)
        pool = torch.randn(1, 2, 16, 8)
        want = offroad.resolve("fla.ops.chunk_gated_delta_rule")(q, q, v, g, -g, None, pool, True, True)
        torch.testing.assert_close(ops.chunk_gated_delta_rule(q, q, v, g, -g, None, pool, True, None, False, True), want)
        got = ops.fused_recurrent_gated_delta_rule(q, q, v, g, -g, None, pool, True, None, torch.tensor([0]), None, True)
        torch.testing.assert_close(got, want)

        assert ops.layernorm_guard.LayerNormFn.apply(x, weight[:, 0], None).abs().max() == 0
        assert ops.RMSNormGated(8)(x).allclose(x) and "drifted" not in statuses.values()
        assert conv.causal_conv1d_fn is offroad.resolve(f"{conv.__name__}.causal_conv1d_fn")
    """
    hosted_in(skeleton(tmp_path, "vllm15"), source)


@pytest.mark.parametrize(
    ("device", "options", "status"),
    [("cuda", [], "skipped"), ("npu", [], "applied"), ("cuda", ["--backend", "portable"], "applied")],
)
def test_a_triton_kernel_that_works_is_left_alone(tmp_path, device, options, status):
    source = f"""
        assert statuses["causal_conv1d_fn"] == statuses["chunk_gated_delta_rule"] == "{status}"
        assert conv.causal_conv1d_fn.__module__.startswith("offroad") == {status == "applied"}
    """
    hosted_in(skeleton(tmp_path, "vllm15", triton=True, device=device), source, *options)


@pytest.mark.parametrize(
    ("release", "version", "model"), [("15", "0.15.0", "qwen3_next"), ("18", "0.18.0", "qwen3_5")]
)
def test_vllm_ascends_own_layers_run_on_the_emulated_310p(tmp_path, release, version, model):
    packages = [UPSTREAM / name for name in (f"vllm{release}", f"ascend{release}", "gguf", "torchvision")]
    # vllm-ascend reads VLLM_VERSION in the place of vLLM's own, which for 0.15 is a patch release later.
    env = {"PYTHONPATH": os.pathsep.join(map(str, [*packages, ROOT / "tests"])), "VLLM_VERSION": version}
    program = Path(__file__).with_name("ascend_layers.py")
    run(OFFROAD, "run", PYTHON, program, model, cwd=tmp_path, env=LOCAL | env)


@pytest.mark.parametrize("options", [[], ["--backend", "portable"]])
def test_with_triton_vllm_ascends_layer_keeps_all_its_kernels_or_none(tmp_path, options):
    """Its states lie another way than vLLM's, so a mixture would be wrong. The kernels here are only names."""
    names = [
        "chunk_gated_delta_rule",
        "fused_recurrent_gated_delta_rule",
        "fused_sigmoid_gating_delta_rule_update",
    ]
    files = {f"vllm_ascend/{name}.py": "" for name in ("__init__", "patch/worker/patch_triton")}
    files["vllm_ascend/patch/worker/patch_qwen3_next.py"] = f"{' = '.join(names)} = print"
    source = f"""
        from vllm_ascend.patch.worker import patch_qwen3_next as layer
        owners = {{getattr(layer, name).__module__ for name in {names}}}
        assert owners == {{"{"offroad.shims.vllm_ascend._layers" if options else "builtins"}"}}
        for name in ("fused_recurrent_gated_delta_rule", "l2norm_fwd"):
            assert statuses[name] == "{"applied" if options else "skipped"}"
        offroad.uninstall()
        assert layer.chunk_gated_delta_rule is print
    """
    hosted_in(write(skeleton(tmp_path, "vllm15", True, "npu"), files), source, *options)


def test_resolve_follows_the_installed_version_without_importing_it():
    source = """
        import inspect, sys, offroad
        update = offroad.resolve("vllm.model_executor.layers.mamba.ops.causal_conv1d.causal_conv1d_update")
        assert "vllm" not in sys.modules
        print(*list(inspect.signature(update).parameters)[9:11])
    """
    orders = [
        python(source, env={"PYTHONPATH": UPSTREAM / name}).stdout.split()
        for name in ("vllm15", "vllm", "none")
    ]
    assert orders == [
        ["pad_slot_id", "block_idx_last_scheduled_token"],
        ["null_block_id", "block_idx_last_scheduled_token"],
        ["null_block_id", "validate_data"],
    ]
