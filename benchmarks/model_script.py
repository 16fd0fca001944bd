"""An ordinary transformers script, which knows nothing of offroad. It times what standard input asks for.

python model_script.py MODEL DTYPE ATTENTION
"""

import json
import sys
import time
import warnings

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig, logging

QWEN = "Qwen3.5-0.8B"
PROMPT, CONTEXT, STEPS = 512, 16, 3


def load(name, dtype, attention):
    if name != QWEN:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention).eval()
    config = Qwen3_5TextConfig(
        vocab_size=248320, hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, num_attention_heads=8,
        num_key_value_heads=2, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16,
        tie_word_embeddings=True,
    )  # fmt: skip
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 22) * 0.02  # drawing every weight would take longer than the benchmark
    for parameter in model.parameters():
        for part in parameter.data.view(-1).split(len(noise) - 1009):
            part.copy_(noise[: len(part)] if parameter.dim() > 1 else noise[: len(part)] + 0.5)
        noise = noise.roll(7919)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model.eval()


@torch.inference_mode()
def main(name, dtype, attention):
    warnings.simplefilter("ignore", FutureWarning)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model = load(name, getattr(torch, dtype), attention)
    tokens, caches = torch.randint(1000, 30000, (32, PROMPT)), {}
    for line in sys.stdin:
        batch, best = int(line), float("inf")  # 0 is the prefill
        if batch and batch not in caches:
            # Repeated from one row: transformers' own prefill of 32 can take 17 GB.
            caches = {batch: model(tokens[:1, :CONTEXT], logits_to_keep=1).past_key_values}
            caches[batch].reorder_cache(torch.zeros(batch, dtype=torch.long))
        for step in range(STEPS if batch else 1):
            start = time.perf_counter()
            if batch:
                logits = model(tokens[:batch, step, None], past_key_values=caches[batch]).logits
            else:
                logits = model(tokens[:1], logits_to_keep=1).logits
            best = min(best, time.perf_counter() - start)
        print(json.dumps([best, logits[0, -1, :2048].float().tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
