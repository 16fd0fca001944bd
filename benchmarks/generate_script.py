"""An ordinary transformers script, which knows nothing of offroad. It times what standard input asks for.

python generate_script.py FOLDER
"""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, logging


class Clock(list):
    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def prefill(model, tokens):
    start = time.perf_counter()
    logits = model(tokens).logits
    seconds = time.perf_counter() - start
    assert logits.isfinite().all()
    return seconds


def filled_cache(model, tokens):
    """As long as all but the last 16 tokens. A step's time does not depend on its values, so they repeat."""
    cache, length = model(tokens[:, :16]).past_key_values, tokens.shape[1] - 16
    for layer in cache.layers:
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(length)
        else:
            layer.keys, layer.values = (x.repeat(1, 1, length // 16, 1) for x in (layer.keys, layer.values))
    assert cache.get_seq_length() == length
    return cache


def decode(model, tokens, steps):
    count, clock = steps + 1, Clock()  # the prompt gives the first token
    past = {"cache": filled_cache(model, tokens)} if tokens.shape[1] > 16 else {}
    model.generate(tokens, max_new_tokens=count, do_sample=False, streamer=clock, **past)
    return (clock[-1] - clock[1]) / steps


@torch.no_grad()
def main(folder):
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(folder)
    for line in sys.stdin:
        batch, context, steps = json.loads(line)
        tokens = torch.randint(1000, 16000, (batch, context))
        print(decode(model, tokens, steps) if steps else prefill(model, tokens), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
