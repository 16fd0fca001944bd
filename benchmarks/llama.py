"""An unchanged transformers script under `offroad run`, beside llama.cpp: `python -m benchmarks.llama [WORD ...]`.

The words choose among the shapes, the formats and the steps.
"""

import json
import os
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
# A busy neighbour can spoil several turns in a row, so the shorter steps take more.
TURNS = dict.fromkeys(STEPS, 2) | {"prefill": 4, "decode": 9}


def _ask(process, step):
    time.sleep(harness.PAUSE_SECONDS)
    print(json.dumps(step), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"{process.args} ended with status {process.wait()}")
    return float(line)


def _race(folder, options, files, steps):
    """The best seconds of offroad and of llama.cpp for each step."""
    paths = os.pathsep.join(str(UPSTREAM / name) for name in ("ggml", "gguf"))
    theirs = os.environ | {"PYTHONPATH": paths, "LLAMA_CPP_LIB_PATH": str(ggml.FOLDER)}
    commands = [
        ([sys.executable, "-m", "offroad", "run", *options, HERE / "generate_script.py", folder], None),
        ([sys.executable, HERE / "llama_script.py", *files, str(torch.get_num_threads())], theirs),
    ]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = [
            stack.enter_context(subprocess.Popen(command, env=env, **pipes)) for command, env in commands
        ]
        for side in sides:
            _ask(side, (1, 16, 8))
        for step in steps:
            rounds = [[_ask(side, STEPS[step]) for side in sides] for _ in range(TURNS[step])]
            yield [min(times) for times in zip(*rounds, strict=True)]


def print_table(words=()):
    sys.path.append(str(UPSTREAM / "gguf"))
    transformers.logging.disable_progress_bar()
    shapes, formats, steps = (
        [name for name in table if name in words] or [*table]
        for table in (checkpoints.SHAPES, FORMATS, STEPS)
    )
    columns = [f"{step}: offroad; llama.cpp; speed" for step in steps]
    harness.print_heading(f"{TITLE}, milliseconds", "shape", "weights", *columns)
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
                times = _race(folder, options, (file, narrow), steps)
                cells = [f"{ours * 1e3:,.1f}; {peer * 1e3:,.1f}; {peer / ours:.2f}x" for ours, peer in times]
                harness.print_row(shape, name, *cells)


if __name__ == "__main__":
    print_table(sys.argv[1:])
