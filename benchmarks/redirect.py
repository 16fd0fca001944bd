"""What the redirect costs: a small model's decode step, and single calls, with and without it."""

import statistics
import time
import warnings
from contextlib import contextmanager

import torch

import offroad
from benchmarks import harness

TITLE = "Redirect"
ROUNDS, STEPS, CALLS = 41, 20, 20_000
# Name: hidden size, layers. The smaller a model, the more of its step is Python.
MODELS = {"Llama, 4 layers of 64": (64, 4), "Llama, 8 layers of 256": (256, 8)}


@contextmanager
def _redirected(on):
    """It is switched within one process, so that both sides time the same weights and memory."""
    if on:
        with warnings.catch_warnings(action="ignore"):  # that transformers is already imported
            offroad.install(device="cpu", fast_linear=False)
    try:
        yield "cuda" if on else "cpu"
    finally:
        offroad.uninstall()


def _decoder(hidden, layers):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=hidden,
        intermediate_size=hidden * 3,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config).eval()

    def decode(device):
        """Seconds a step, and the last logits. The token goes through the host, as in a sampling loop."""
        result = model(torch.arange(16, device=device)[None])
        times = []
        for _ in range(STEPS):
            start = time.perf_counter()
            token = torch.tensor([[result.logits[0, -1].argmax().item()]]).to(device)
            result = model(token, cache=result.cache)
            times.append(time.perf_counter() - start)
        return statistics.median(times), result.logits

    return decode


def _call(function):
    def repeat(device):
        x, start = torch.ones(4, device=device), time.perf_counter()
        for _ in range(CALLS):
            result = function(x, device)
        return (time.perf_counter() - start) / CALLS, result

    return repeat


def _row(name, run):
    seconds = {False: [], True: []}
    for turn in range(ROUNDS):
        results = []
        for on in (False, True) if turn % 2 else (True, False):
            with _redirected(on) as device:
                elapsed, result = run(device)
            seconds[on].append(elapsed), results.append(result)
        if not torch.equal(*results):
            raise AssertionError(f"the redirect changed the result of {name}")
    plain, ours = (statistics.median(seconds[on]) * 1e6 for on in (False, True))
    low, middle, high = statistics.quantiles(
        [b / a - 1 for a, b in zip(seconds[False], seconds[True], strict=True)]
    )
    harness.print_row(name, f"{plain:,.2f}", f"{ours:,.2f}", f"{middle:+.1%}", f"{low:+.1%} to {high:+.1%}")


def print_table():
    harness.print_heading(f"{TITLE}, microseconds", "case", "torch", "redirected", "slower by", "quartiles")
    for name, shape in MODELS.items():
        _row(f"decode step, {name}", _decoder(*shape))
    _row("`x.to(dtype)`", _call(lambda x, device: x.to(torch.float32)))
    _row("`x.to(device)`", _call(lambda x, device: x.to(device)))
    _row("`torch.ones(4, device=device)`", _call(lambda x, device: torch.ones(4, device=device)))
