"""nano-vllm, eager and with CUDA graphs, against transformers' Qwen3 in float64."""

import json

import pytest
import torch
from support.processes import HOSTS, OFFROAD, UPSTREAM, run, write
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

PROMPTS = [[5, 17, 3, 88, 41], [9, 2], [70, 71, 12, 30, 4, 4, 63, 21, 50]]
NEW_TOKENS = 12

PROGRAM = f"""
    import json, sys, torch
    torch.compiler.set_stance(force_backend="aot_eager")  # Inductor would spend minutes in the C++ compiler
    from transformers import Qwen3Config
    Qwen3Config.rope_scaling = None  # nano-vllm predates transformers 5
    from nanovllm import LLM, SamplingParams

    llm = LLM(sys.argv[1], enforce_eager=sys.argv[2] == "eager", max_model_len=64, max_num_batched_tokens=64,
              max_num_seqs=8)
    torch.manual_seed(0)  # which settles exact ties
    sampling = SamplingParams(temperature=1e-4, max_tokens={NEW_TOKENS}, ignore_eos=True)
    print(json.dumps([result["token_ids"] for result in llm.generate({PROMPTS}, sampling, use_tqdm=False)]))
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=96, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=16, max_position_embeddings=64, initializer_range=0.15,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6}, attn_implementation="eager",
    )  # fmt: skip
    model = Qwen3ForCausalLM(config).bfloat16()
    model.save_pretrained(folder)
    words = models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w1").save_pretrained(folder)
    return folder, model.double()


@pytest.mark.parametrize("mode", ["eager", "graphs"])
def test_it_generates_what_transformers_does(checkpoint, mode, tmp_path):
    folder, oracle = checkpoint
    variables = {"PYTHONPATH": f"{HOSTS / 'nano_vllm'}:{UPSTREAM / 'triton'}", "GLOO_SOCKET_IFNAME": "lo"}
    script = write(tmp_path, {"main.py": PROGRAM}) / "main.py"
    result = run(OFFROAD, "run", "--report", script, folder, mode, env=variables)
    assert "Triton kernels are compiled" in result.stderr and "not patch" not in result.stderr

    for prompt, tokens in zip(PROMPTS, json.loads(result.stdout.splitlines()[-1]), strict=True):
        assert len(tokens) == NEW_TOKENS and len(set(tokens)) > NEW_TOKENS // 2
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        # Each token is the oracle's best, unless bf16 cannot tell it from the best.
        behind = logits.amax(-1) - logits[range(NEW_TOKENS), tokens]
        assert behind.max() < 0.05 and (behind == 0).sum() >= NEW_TOKENS - 1
