"""An unchanged transformers script under `offroad run`, beside llama.cpp: `python -m benchmarks.llama [WORD ...]`.

The words choose among the shapes, the formats and the steps, and "avx2" holds a CPU with AVX-512 to that.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers

from benchmarks import checkpoints, ggml, harness

TITLE = "Beside llama.cpp"
HERE, UPSTREAM = Path(__file__).parent, ggml.FOLDER.parents[2]
# By name: the checkpoint's dtype, offroad's options, and llama.cpp's format.
FORMATS = {
    "bf16": (torch.bfloat16, [], "BF16"),
    "int8": (torch.bfloat16, ["--weights", "int8"], "Q8_0"),
    "int4": (torch.bfloat16, ["--weights", "int4"], "Q4_0"),
    "fp16": (torch.float16, [], "F16"),
}
# By name: the batch, the prompt's tokens, and the steps to decode.
STEPS = {"prefill": (1, 512, 0), "decode": (1, 16, 32), "batch-8": (8, 16, 32), "after-4096": (1, 4096, 32)}
# Memory's speed jumps from turn to turn, so the median counts, and the shorter steps take more turns.
TURNS = dict.fromkeys(STEPS, 3) | {"decode": 11}
HELD_TO_AVX2 = {
    "OFFROAD_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "LLAMA_CPP_LIB_PATH": str(ggml.FOLDER.parents[1] / "avx2/bin"),
}


def _ask(process, step):
    time.sleep(harness.PAUSE_SECONDS)
    print(json.dumps(step), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"{process.args} ended with status {process.wait()}")
    return float(line)


def _race(folder, options, files, steps, limits):
    """For each step, offroad's seconds, and llama.cpp's with the better of flash attention off and on."""
    paths = os.pathsep.join(str(UPSTREAM / name) for name in ("ggml", "gguf"))
    theirs = os.environ | {"PYTHONPATH": paths, "LLAMA_CPP_LIB_PATH": str(ggml.FOLDER)} | limits
    commands = [
        (
            [sys.executable, "-m", "offroad", "run", *options, HERE / "generate_script.py", folder],
            os.environ | limits,
        ),
        ([sys.executable, HERE / "llama_script.py", *files, str(torch.get_num_threads())], theirs),
    ]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ours, llama = (
            stack.enter_context(subprocess.Popen(command, env=env, **pipes)) for command, env in commands
        )
        contenders = (ours, ()), (llama, (0,)), (llama, (1,))
        for side, flash in contenders:
            _ask(side, (1, 16, 8, *flash))
        for step in steps:
            turns = [
                [_ask(side, STEPS[step] + flash) for side, flash in contenders] for _ in range(TURNS[step])
            ]
            first, *others = map(statistics.median, zip(*turns, strict=True))
            yield first, min(others)


def print_table(words=()):
    sys.path.append(str(UPSTREAM / "gguf"))
    transformers.logging.disable_progress_bar()
    shapes, formats, steps = (
        [name for name in table if name in words] or [*table]
        for table in (checkpoints.SHAPES, FORMATS, STEPS)
    )
    columns = [f"{step}: offroad; llama.cpp; speed" for step in steps]
    limits = HELD_TO_AVX2 if "avx2" in words else {}
    harness.print_heading(
        f"{TITLE}{', held to AVX2' * bool(limits)}, milliseconds", "shape", "weights", *columns
    )
    for shape in shapes:
        config = checkpoints.SHAPES[shape]()
        with tempfile.TemporaryDirectory() as scratch:
            checkpoints.save_gguf(
                checkpoints.narrowed(config), "Q8_0", narrow := Path(scratch, "narrow.gguf")
            )
            for name in formats:
                dtype, options, kind = FORMATS[name]
                folder, file = Path(scratch, str(dtype)), Path(scratch, "model.gguf")
                if not folder.exists():
                    checkpoints.save_pretrained(config, dtype, folder)
                checkpoints.save_gguf(config, kind, file)
                times = _race(folder, options, (file, narrow), steps, limits)
                cells = [f"{ours * 1e3:,.1f}; {peer * 1e3:,.1f}; {peer / ours:.2f}x" for ours, peer in times]
                harness.print_row(shape, name, *cells)


def print_tables():
    print_table()
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        print_table(["avx2", "prefill", "decode"])


if __name__ == "__main__":
    print_table(sys.argv[1:])
