"""python -m benchmarks [WORD]: every case, or those whose name holds WORD."""

import sys

import torch

from benchmarks import attention, conv1d, delta_rule, gpu, harness, redirect, roofline, speech, token2wav
from offroad.doctor import machine

word = " ".join(sys.argv[1:])
native = machine.native()
if not native["loaded"]:
    sys.exit(f"There is no native back end to measure: {native['reason']}")
print(f"{machine.cpu_name()}, {native['isa']}, {native['threads']} threads, torch {torch.__version__}")
print(
    f"Peak {roofline.peak_flops() / 1e9:.0f} fp32 GFLOP/s; memory {roofline.bandwidth(1 << 30) / 1e9:.0f} GB/s"
)
with torch.inference_mode():
    for suite in (attention, conv1d, delta_rule):
        if cases := [case for case in suite.cases() if word in f"{suite.TITLE.lower()} {case.name}"]:
            harness.print_table(suite.TITLE, cases, suite.CONTENDERS)
    if word == "gpu" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device to measure")
    if word in "gpu" and torch.cuda.is_available():
        gpu.print_table()
    if word in redirect.TITLE.lower():
        redirect.print_table()
if word in "speech":
    speech.main()
if word in token2wav.TITLE.lower():
    token2wav.print_table()
