"""python -m benchmarks [WORD]: every case, or only the cases whose name holds WORD."""

import sys

import torch

from benchmarks import (
    attention,
    codec,
    conv1d,
    delta_rule,
    extensions,
    gpu,
    graphs,
    growth,
    half,
    harness,
    linear,
    llama,
    models,
    own_kernels,
    redirect,
    roofline,
    rounding,
    sampling,
    serve,
    speech,
    ssm,
    token2wav,
)
from offroad.doctor import machine


def race(suite, title, shapes):
    if names := [name for name in shapes if word in f"{title} {name}".lower()]:
        harness.print_table(title, suite.cases(names), suite.CONTENDERS)


word = " ".join(sys.argv[1:]).lower()
native = machine.native()
if not native["loaded"]:
    sys.exit(f"There is no native back end to measure: {native['reason']}")
if word == "gpu" and not torch.cuda.is_available():
    sys.exit("There is no CUDA device to measure")
hardware = f"{machine.cpu_name()}, {native['isa']}, {native['threads']} threads, torch {torch.__version__}"
print(hardware)
print(
    f"Peak {roofline.peak_flops() / 1e9:.0f} fp32 GFLOP/s; memory {roofline.bandwidth(1 << 30) / 1e9:.0f} GB/s"
)
with torch.inference_mode():
    for suite in (attention, conv1d, delta_rule, ssm, linear):
        race(suite, suite.TITLE, suite.SHAPES)
    for suite in (attention, conv1d, delta_rule, linear):
        race(suite, f"{suite.TITLE}, other shapes", suite.OTHER_SHAPES)
    for suite in (
        *([gpu] if torch.cuda.is_available() else []),
        growth,
        models,
        rounding,
        sampling,
        graphs,
        own_kernels,
        extensions,
        codec,
        redirect,
        half,
    ):
        if word in suite.TITLE.lower():
            suite.print_table()
for suite, run in (
    (llama, llama.print_tables),
    (speech, speech.main),
    (serve, serve.main),
    (token2wav, token2wav.print_table),
):
    if word in suite.TITLE.lower():
        run()
