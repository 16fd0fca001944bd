"""llama.cpp, through its C interface. It times what standard input asks for.

python llama_script.py FILE NARROW_FILE THREADS

A long context is filled by the narrow model, whose caches have the same shapes.
"""

import ctypes
import json
import sys
import time
from functools import cache

import numpy as np
from llama_cpp import llama_cpp as llama

_SILENCE = llama.llama_log_callback(lambda *_: None)


def run(context, tokens, position, all_logits):
    count = tokens.size
    batch = llama.llama_batch_init(count, 0, 1)
    batch.n_tokens = count
    for i, ((row, column), token) in enumerate(np.ndenumerate(tokens)):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, position + column, 1, row
        batch.logits[i] = all_logits or column == tokens.shape[1] - 1
    start = time.perf_counter()
    if llama.llama_decode(context, batch):
        raise RuntimeError("llama_decode failed")
    llama.llama_synchronize(context)
    seconds = time.perf_counter() - start
    llama.llama_batch_free(batch)
    return seconds


def new_context(model, threads, flash, batch, length, steps):
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_seq_max, options.n_batch = (
        batch * (length + steps + 1),
        batch,
        max(batch * length, 512),
    )
    options.n_threads = options.n_threads_batch = threads
    options.flash_attn_type = flash
    return llama.llama_init_from_model(model, options)


@cache
def state_after(model, threads, flash, length):
    context = new_context(model, threads, flash, 1, length, 0)
    run(context, np.random.randint(1000, 16000, (1, length)), 0, False)
    state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(context, 0))()
    llama.llama_state_seq_get_data(context, state, len(state), 0)
    llama.llama_free(context)
    return state


def measure(model, narrow, threads, flash, batch, length, steps):
    context = new_context(model, threads, flash, batch, length, steps)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    run(context, np.full((batch, 1), 1000), 0, False)  # as llama-bench warms up
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    filled = length - 16 if steps else 0
    if filled:
        state = state_after(narrow, threads, flash, filled)
        assert llama.llama_state_seq_set_data(context, state, len(state), 0) == len(state)
    seconds = run(context, np.random.randint(1000, 16000, (batch, length - filled)), filled, not steps)
    if steps:
        seconds = 0
        for step in range(steps):
            logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (batch, vocabulary))
            assert np.isfinite(logits).all()
            seconds += run(context, logits.argmax(1)[:, None], length + step, False) / steps
    llama.llama_free(context)
    return seconds


def load(file):
    model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
    return model or sys.exit(f"llama.cpp cannot load {file}")


def main(file, narrow_file, threads):
    llama.llama_log_set(_SILENCE, ctypes.c_void_p())
    llama.llama_backend_init()
    models = load(file), load(narrow_file)
    for line in sys.stdin:
        *step, flash = json.loads(line)
        print(measure(*models, int(threads), flash, *step), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
