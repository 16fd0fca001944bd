"""Real CUDA extensions under `offroad run`, beside the same work in torch."""

import os
import subprocess
import sys
from pathlib import Path

TITLE = "CUDA extensions"
ROOT = Path(__file__).parents[1]


def print_table():
    paths = os.pathsep.join([str(ROOT), str(ROOT / "build/hosts/cuda_extensions")])
    # Without offroad's speed-ups, so that torch's side is torch's own.
    command = [sys.executable, "-m", "offroad", "run", "--device", "cpu", "--no-speedups"]
    subprocess.run(
        [*command, "-m", "benchmarks.extensions_script"],
        env=os.environ | {"PYTHONPATH": paths, "RWKV_CUDA_ON": "1", "RWKV_V7_ON": "1"},
        check=True,
    )
