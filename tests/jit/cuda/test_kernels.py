"""The runtime and the rewriter, on kernels that need none of torch's headers."""

import ctypes
import platform
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import write

from offroad.jit import toolchain
from offroad.jit.cuda import build, extension, loading
from offroad.jit.cuda.features import Refusal

HERE = Path(__file__).parent
R = np.arange(4096, dtype=np.float32)


@pytest.fixture(scope="module")
def run():
    """Gives the buffer after a case, its error, and whether it took lockstep."""
    described = extension.describe("cases", [HERE / "races.cu", HERE / "features.cu"], [], [], [])
    library = ctypes.CDLL(loading.as_operators(build.library(described)))

    def run(name, given=R):
        x, error = given.astype(np.float32), ctypes.create_string_buffer(1024)
        loading.totals.clear()
        getattr(library, name)(ctypes.c_void_p(x.ctypes.data), error)
        return x, error.value.decode(), any(each[1] for each in loading.totals.values())

    return run


def with_(*parts):
    """The usual input, with these values from each of these offsets."""
    x = R.copy()
    for offset, values in zip(parts[::2], parts[1::2], strict=True):
        x[offset : offset + np.size(values)] = np.ravel(values)
    return x


def each(count, value):
    return [value(t) for t in range(count)]


FEATURES = {
    "launches": with_(0, (R[:288] + 5) * ([6] * 4 + [2] * 4 + [1] * 280)),
    "variables": with_(0, each(64, lambda t: 96 if t % 2 else 2 * (63 - t)), 64, 64),
    "shuffles": with_(
        *(0, each(64, lambda t: t // 8 * 8 + 3), 64, each(64, lambda t: t - 2 * (t % 16 >= 2))),
        *(128, each(64, lambda t: t + 5 * (t % 32 < 27)), 192, each(64, lambda t: t ^ 1)),
        *(256, [1011] * 32 + [111] * 32, 320, np.repeat(R[:64].reshape(4, 16).sum(1), 16)),
    ),
    "atomics": with_(0, [4] * 1024, 2000, 2512, 2048, np.int32(0x45800000 + 1023).view(np.float32)),
    "maths": with_(16, [0.5, 1, 2, 2, 1, 2, 0, 32, 0, 1]),
    "groups": with_(
        *(0, np.repeat(R[:128].reshape(8, 16).sum(1), 16)),
        *(128, R[:128].reshape(8, 16).cumsum(1) + 10000 * (np.arange(8)[:, None] % 4)),
    ),
    "idioms": with_(0, each(32, lambda t: 48 + 4 * (t % 8) + 4 + 31 - t + 101 + 1005), 40, [-4] * 4),
    "two_readings": with_(0, [800, 2, 0, 1, 3]),
    "any_group": with_(0, R[63::-1], 64, R[64:128].reshape(2, 32)[:, ::-1], 128, 2 * R[:64] - 50),
    "small_steps": with_(0, [5, 7, 7, 5, 16, 0]),
    "through_the_first_row": with_(0, [7, 7]),
    "no_return": with_(0, [-1, -1]),
    "from_the_left": with_(0, [100, 101, 1, 2, 102, 103]),
    "namesakes": with_(0, [15, 2], 9, 3),
    "from_libraries": with_(2, 7),
    "edges": with_(
        *(0, [0, -(2**31), -(2.0**63), 1 + 2**-23, 1 - 2**-24, 1, -(2**24) - 2]),
        *(7, [2**-24, -(2**-24), 65504, -1, 0, 1, 0x80FF, 0x0201, 2]),
    ),
    "symbol_by_address": with_(0, R[100:104]),
    "narrow_sums": with_(0, R[:3000] + 1, 3000, 3000),
    "indirect_pointers": with_(0, 7),
    "cub_scan": with_(0, (R[:256] * (R[:256] < 200)).cumsum()),
    "cub_collectives": with_(0, R[:96].cumsum() - R[:96], 96, [R[:90].sum(), 95, R[:96].sum(), 496]),
}
IN_LOCKSTEP = {
    "warp_reduction": with_(128, R[:128].reshape(2, 64).sum(1)),
    "no_barrier": with_(0, R[:512].reshape(2, 256)[:, ::-1]),
    "reused_tile": with_(0, R[:192].reshape(3, 64)[:, ::-1]),
    "last_lane_broadcasts": with_(0, [31] * 32),
    "scan_by_choice": with_(0, R[:32].cumsum()),
    "uneven_loops": with_(0, each(32, lambda t: t // 2 + 1)),
    "through_calls": with_(0, each(32, lambda t: (31 - t) * (1 - t % 2))),
    "structs_in_place": with_(0, 2 * R[:64], 64, R[31::-1]),
    "copies_in_place": with_(0, R[:96] + 1, 200, 7),
    "global_exchange": with_(0, each(96, lambda t: t ^ 1)),
    "read_after_atomics": with_(0, [496] * 32),
    "same_flag": with_(0, 7),
    "last_block_sums": with_(100, 2 * R[:8], 200, 208, 300, 356),
    "active_lanes": with_(0, each(32, lambda t: t if t % 4 else 8), 32, [32] * 32),
    "compare_and_swap": with_(200, 200 + R[:128].sum()),
}
ERRORS = {
    "lost_updates": "has a race",
    "lost_between_blocks": "has a race",
    "one_store_wins": "has a race",
    "shift_across_blocks": "has a race",
    "either_branch_first": "has a race",
    "absent_lane": "has a race",
    "waits_for_a_block": "waits in a loop",
    "stray_write": "writes 4 bytes out of bounds, at offset 16384 of a buffer of 16384, in thread (0, 0, 0) of block (16,",
    "stray_read": "reads 4 bytes out of bounds, at offset -4 ",
    "far_away": "out of bounds: the address is in no living tensor",
    "stray_shared": "out of bounds in shared memory, in thread (32,",
    "too_little_shared": "out of bounds in shared memory, in thread (16,",
    "stray_memcpy": "writes 64 bytes out of bounds",
    "wild_local": "out of bounds",
    "store_past_local": "writes past a local array or a variable at",
    "past_local_in_a_call": "writes past a local array or a variable at",
    "stepping_past_local": "writes past a local array",
    "deep_recursion": "or its stack",
    "wide_shift": "shifts by a whole word or more at",
    "negative_to_unsigned": "an integer type that cannot hold it at",
    "asserts": "the assertion `x[t] < 3` at",
    "reaches_ptx": "inline PTX at races.cu:",
    "too_many_threads": "more threads than CUDA allows",
}
WARNINGS = {
    "past_local": "reads past a local array",
    "past_constant": "reads past a local array or a variable",
    "before_local": "gives an array a negative index",
}
if platform.machine() == "x86_64":  # Arm, like a GPU, does not trap
    ERRORS["by_zero"] = "divides an integer by zero"


# One test, so that only one of pytest's processes builds the library.
@pytest.mark.filterwarnings("error:offroad")
def test_kernels(run, subtests):
    for name, expected in (FEATURES | IN_LOCKSTEP).items():
        with subtests.test(name):
            x, error, was_in_lockstep = run(name)
            assert (error, was_in_lockstep) == ("", name in IN_LOCKSTEP)
            np.testing.assert_array_equal(x, expected)

    for name, words in ERRORS.items():
        with subtests.test(name):
            x, error, _ = run(name)
            assert f"the CUDA kernel {name}_kernel (races.cu:" in error and words in error
            np.testing.assert_array_equal(x, R)  # all that it wrote is undone

    for name, words in WARNINGS.items():
        with subtests.test(name), pytest.warns(RuntimeWarning, match=rf"{name}_kernel .* {words}.*races.cu:"):
            assert run(name)[1] == ""

    with subtests.test("another buffer"), pytest.warns(RuntimeWarning, match="that it was not given"):
        assert run("in_another_buffer")[1] == ""

    with subtests.test("freed memory"):
        assert "out of bounds" in run("freed")[1]

    with subtests.test("a race that the first launch does not show"):
        assert run("only_some_data_races", 0 * R)[1:] == ("", False)
        np.testing.assert_array_equal(run("only_some_data_races", R + 1)[0][:32], R[32:0:-1])

    with subtests.test("rounding"):
        torch.manual_seed(0)
        given = torch.randn(4096) * 10 ** torch.linspace(-9, 6, 1024).repeat(4)
        given[:6] = torch.tensor([65519.9, 65520, 2**-25, 3 * 2**-25, 1 + 2**-11, -torch.inf])
        x = torch.from_numpy(run("rounding", given.numpy())[0]).view(4, -1)
        assert torch.equal(x[1], x[0].half().float()) and torch.equal(x[2], x[0].bfloat16().float())
        with np.errstate(over="ignore"):
            fused = (x[0].half().double().numpy() * 3 + 1).astype(np.float16)
        np.testing.assert_array_equal(x[3], fused - np.float16(2))

    with subtests.test("cub on the host"):
        given = with_(0, np.random.default_rng(0).integers(-20, 20, 512))
        x, order = run("cub_device", given)[0], np.argsort(given[:512], kind="stable")
        np.testing.assert_array_equal(x[1024:2048], [*given[order], *(512 + order)])
        np.testing.assert_array_equal(x[2048:2560], R[512:1024].cumsum() - R[512:1024])
        assert x[3000] == 19


def test_a_header_that_a_macro_names_is_not_forgotten(tmp_path):
    source = """
        #define NAME "value.h"
        #include NAME
        int min(int, int) { return VALUE; }  // outside a .cu file, this is no clash with CUDA's
        extern "C" [[gnu::visibility("default")]] int f() { return min(0, 0); }
    """
    for value in (1, 2):
        write(tmp_path, {"a.cpp": source, "value.h": f"#define VALUE {value}"})
        built = build.library(extension.describe("a", [tmp_path / "a.cpp"], [], [], []))
        assert ctypes.CDLL(loading.as_operators(built)).f() == value


def test_a_compiler_that_leaves_out_the_checks_is_refused(tmp_path, monkeypatch):
    write(tmp_path, {"wrapper": 'exec g++ "$@" -fno-sanitize=thread', "a.cu": f"// {tmp_path}"})
    monkeypatch.setattr(toolchain, "gcc", lambda: ("sh", str(tmp_path / "wrapper")))
    with pytest.raises(Refusal, match="does not do -fsanitize=thread"):
        build.library(extension.describe("unchecked", [tmp_path / "a.cu"], [], [], []))
