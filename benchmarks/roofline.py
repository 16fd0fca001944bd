"""The least time in which this CPU could do a case: the larger of flops over peak and bytes over bandwidth."""

import ctypes
import mmap
import os
import platform
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch


@cache
def _probes():
    tuning = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "roofline.so"), Path(__file__).with_suffix(".cpp")
        flags = ["-O3", tuning, "-ffp-contract=fast", "-std=c++17", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        probes = ctypes.CDLL(str(library))
    probes.multiply_add.restype = probes.read_memory.restype = ctypes.c_double
    probes.multiply_add.argtypes = [ctypes.c_long]
    probes.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]
    return probes


def _best_rate(work, tries=15):
    """Units a second, with `work(thread)` running on as many threads as torch uses."""
    threads, rates = torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)


_peaks = []


def peak_flops():
    """The best seen so far. It is measured afresh for each case, since a shared machine's speed drifts."""
    probes = _probes()
    _peaks.append(_best_rate(lambda _: probes.multiply_add(3_000_000)))
    return max(_peaks)


def _on_huge_pages(size):
    """Which are read faster, and which a contender may well use."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).zero_()


def reader(size):
    """Gives the bytes a second over a working set of this size, at the best of some tries that each read `total`."""
    probes, share = _probes(), size // torch.get_num_threads() // 4096 * 4096 + 4096
    buffers = [_on_huge_pages(share) for _ in range(torch.get_num_threads())]

    def read(total, tries):
        passes = max(2, total // (share * len(buffers)))
        return _best_rate(lambda thread: probes.read_memory(buffers[thread].data_ptr(), share, passes), tries)

    return read


@cache
def bandwidth(size):
    """From whichever cache level holds a working set of this size."""
    return reader(size)(2 << 30, 15)


def floor(flops, size, working_set=None):
    return max(
        flops / peak_flops(), size / (bandwidth.__wrapped__(working_set) if working_set else bandwidth(size))
    )
