"""A program whose CUDA requests go to the emulated npu, or whose GPU torch cannot use."""

import re

import pytest
from support.processes import OFFROAD, ROOT, hosted, python, run, write

TESTS = {"PYTHONPATH": ROOT / "tests"}


def test_float64_becomes_float32_with_one_warning():
    source = """
        import numpy, offroad, pytest, torch
        from support import npu

        npu.start()
        wide, array = torch.arange(4.0).double(), numpy.arange(4.0)
        with pytest.raises(npu.Fault):  # it has not asked for CUDA, and may be ready for this
            wide.to("npu")
        x = torch.arange(4.0).cuda()
        for made in (
            wide.cuda(), wide.to("cuda"), wide.to(x.device), wide.to(device=0), wide.to("cuda", torch.float64),
            wide.float().to("cuda", dtype=torch.double), wide.type(torch.cuda.DoubleTensor), wide.type_as(x),
            x.double(), x.to(torch.float64), x.to(float), x.to(dtype=torch.float64, copy=True), x.type(torch.float64),
            torch.arange(4, dtype=torch.float64, device="cuda"), torch.arange(4, dtype=float, device=x.device),
            torch.tensor(array, device="cuda"), torch.tensor(list(array), device="cuda"),
            torch.as_tensor(wide, device="cuda"), torch.as_tensor(x, dtype=torch.float64),
            torch.zeros_like(wide, device="cuda") + x, torch.zeros_like(x, dtype=torch.float64) + x,
            x.new_zeros(4, dtype=torch.float64) + x, wide.new_zeros(4, device="cuda") + x,
            torch.tensor([0, *array[1:]], device="cuda"), x[None].sum(0, dtype=torch.float64),
            torch.cumsum(x[None], 0, dtype=float)[0], x[None].norm(dim=0, dtype=torch.float64),
            torch.softmax(x[None], 0, torch.float64)[0] * x,
        ):
            assert (made.device.type, made.dtype, made.tolist()) == ("npu", torch.float32, [0, 1, 2, 3])
        for widened in (
            x.double(), x.to(float), x.to("cuda", torch.float64, False, False), x.type(torch.float64),
            x.type(torch.cuda.DoubleTensor), torch.as_tensor(x, dtype=torch.float64),
        ):
            assert widened.add_(1)[0] == 1 and x[0] == 0  # on CUDA each is a copy
        torch.set_default_dtype(torch.float64)
        made = torch.randn(2, device="cuda"), torch.tensor([0.5], device=0), torch.arange(2, device="cuda"), torch.ones(2)
        assert [each.dtype for each in made] == [torch.float32, torch.float32, torch.int64, torch.float64]
        torch.set_default_dtype(torch.float32)
        traced = torch.compile(lambda y: torch.sum(y.softmax(0)) + torch.linalg.norm(y), backend="eager", fullgraph=True)
        assert traced(torch.ones(4)) == 3 and wide.sum(dtype=torch.float64).dtype == torch.float64
        with torch.device("cuda"):
            assert torch.ones(2, dtype=torch.float64).dtype == torch.float32
        for layer in (torch.nn.Linear(2, 2).double().cuda(), torch.nn.Linear(2, 2).to("cuda", torch.float64).double()):
            assert (layer.weight.device.type, layer.weight.dtype) == ("npu", torch.float32)
        for kept in (x.cpu().double(), x.to("cpu", torch.float64), x.to(wide), torch.tensor(array), wide.to("cpu")):
            assert kept.is_cpu and kept.dtype == torch.float64
        offroad.uninstall()
        with pytest.raises(npu.Fault):
            x.double()
    """
    (line,) = [line for line in hosted(source, env=TESTS).stderr.splitlines() if "float64" in line]
    assert line.startswith("<string>:11: RuntimeWarning") and "--device cpu" in line


CASTS = """
import contextlib, numpy, offroad, pytest, torch, warnings
from offroad.base import devices
from offroad.redirect import guesses, sides

if offroad.base.options.device == "cpu":  # for plain tensors, whose views share a storage
    devices.row("cpu").has_wide_types = False
    offroad.uninstall(), offroad.install(device="cpu")
    sides.separate = lambda: None  # an accelerator has no sides
else:
    from support import npu
    npu.start()

def outcome(source, cast, written="result"):
    '''Whether a write reached the other tensor, and whether there was a warning.'''
    guesses._warned.clear(), guesses._watched.clear()
    with warnings.catch_warnings(record=True, action="always") as seen:
        result = cast(source)
        (result if written == "result" else source).add_(1)
        is_shared = source.tolist() == result.tolist()
        del result
    assert all(each.filename == __file__ and "would have copied" in str(each.message) for each in seen)
    return is_shared, bool(seen)

x = torch.ones(2).cuda()
assert x.float() is x and outcome(x, lambda y: y.float()) == (True, False)  # nothing is narrowed yet
with pytest.warns(RuntimeWarning, match="no float64"):
    x.double()

for mode in (contextlib.nullcontext, torch.inference_mode, lambda: torch.device("cuda")):
    with mode():
        for wide in (
            x.double, lambda: torch.from_numpy(numpy.ones(2)).to("cuda"), lambda: x.to(torch.float64),
            lambda: x.type(torch.float64), lambda: torch.ones(2, dtype=torch.float64, device="cuda"),
            lambda: torch.as_tensor(x, dtype=torch.float64), lambda: torch.asarray(x, dtype=torch.float64),
        ):
            for written in ("result", "source"):
                assert outcome(wide(), lambda y: y.float(), written) == (False, False)
            assert outcome(wide(), lambda y: y.double()) == (True, False)
            assert outcome(wide(), lambda y: y.to("cuda", torch.float64, False, True)) == (False, False)
        assert outcome(x.clone(), lambda y: y.double()) == (False, False)
if x.is_cpu:  # the emulated npu has no complex64 either
    assert outcome(x.cdouble(), lambda y: y.cfloat()) == (False, False)

for cast in (
    lambda y: y.to(torch.float32), lambda y: y.to("cuda", torch.float32), lambda y: y.type(torch.float32),
    lambda y: y.type_as(x), lambda y: y.to(x), lambda y: torch.as_tensor(y, dtype=torch.float32),
):
    assert outcome(x.double(), cast) == (False, True)
    assert outcome(x.double() * 2, cast) == (True, True)
for written in ("result", "source"):
    assert outcome(x.double() * 2, lambda y: y.float(), written) == (True, True)
assert outcome(x.double() * 2, lambda y: y[:].float()) == (True, True)

guesses._warned.clear()
with warnings.catch_warnings(record=True, action="always") as seen:  # no guess matters here
    (x.double() * 2).float().add_(1), x.float() + 1
    layer = torch.nn.Linear(2, 2).cuda().double().float().to(torch.float32)
    layer(x).float().sum().backward()
assert not seen and layer.weight.grad is not None
"""


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_cast_from_a_narrowed_tensor_copies_or_warns(tmp_path, device):
    run(OFFROAD, "run", "--device", device, write(tmp_path, {"main.py": CASTS}) / "main.py", env=TESTS)


def test_a_checkpoints_float64_is_converted_and_not_reinterpreted():
    """The emulated npu has no storages, so the CPU plays the device."""
    source = """
        import io, pytest, torch
        from offroad.base import devices

        wide, files = torch.arange(1.0, 5.0).double(), [io.BytesIO(), io.BytesIO()]
        for file, is_zip in zip(files, (True, False)):
            torch.save([wide, wide[1::2], wide.long()], file, _use_new_zipfile_serialization=is_zip)
            file.seek(0)
        devices.row("cpu").has_wide_types = False
        whole, part, integers = torch.load(files[0], map_location="cuda")
        assert whole.dtype == torch.float32 and whole.tolist() == integers.tolist() == [1, 2, 3, 4]
        assert whole.neg_() is whole and part.tolist() == [-2, -4]
        with pytest.raises(RuntimeError, match="old format"):
            torch.load(files[1], map_location="cuda")
    """
    hosted(source)


FAILURES = """
import logging, os, sys, threading, torch
from support import npu

npu.start()
host, there = torch.ones(2), torch.ones(2).cuda()

def mixed():
    host + there

def in_a_thread():
    thread = threading.Thread(target=mixed)
    thread.start(), thread.join()

def in_an_op():
    import flash_attn
    flash_attn.flash_attn_func(there.view(1, 1, 1, 2), host.view(1, 1, 1, 2), host.view(1, 1, 1, 2))

def gate():
    assert host.is_cuda

def exiting_gate():
    if host.device.type != "cuda":
        raise SystemExit("no")

def passing_gate():
    assert host.is_cuda or host.is_cpu

def logged():
    try:
        mixed()
    except RuntimeError as error:
        logging.getLogger("quiet").addHandler(logging.FileHandler(os.devnull))
        logging.getLogger("quiet").exception("failed")
        print(error, file=sys.stderr)

def caught_and_exits():
    try:
        mixed()
    except RuntimeError:
        sys.exit(1)

def read(fail):
    try:
        fail()
    except (RuntimeError, AssertionError) as error:
        print(error, file=sys.stderr)

def only_read():
    read(mixed)

def gate_only_read():
    read(gate)

def read_and_raised():
    try:
        mixed()
    except Exception as error:
        assert "--device" in str(error)
        raise

def named_and_exits():
    try:
        mixed()
    except RuntimeError as error:
        sys.exit(bool(error))

def promoted():
    torch.set_default_dtype(torch.float64)
    there.long() / 2

def own_hook():
    sys.excepthook = lambda *_: None
    mixed()

def unrelated():
    assert host.is_cuda or host.is_cpu
    raise KeyError

def unrelated_exit():
    passing_gate()
    sys.exit(1)

for case in (
    mixed, in_a_thread, in_an_op, gate, exiting_gate, logged, caught_and_exits, own_hook, unrelated, unrelated_exit,
    passing_gate, only_read, gate_only_read, read_and_raised, named_and_exits, promoted,
):
    print("case", case.__name__, file=sys.stderr, flush=True)
    if not os.fork():
        case()
        break
    os.wait()
"""


def test_a_failure_over_tensors_on_two_devices_names_the_remedy(tmp_path):
    stderr = run(OFFROAD, "run", write(tmp_path, {"main.py": FAILURES}) / "main.py", env=TESTS).stderr
    said = {part.split()[0]: part.count("--device cpu") for part in f"\n{stderr}".split("\ncase ")[1:]}
    unadvised = dict.fromkeys(("unrelated", "unrelated_exit", "passing_gate"), 0)
    assert len(said) == 16 and said == dict.fromkeys(said, 1) | unadvised, stderr
    assert "AssertionError: offroad: the program's check" in stderr
    assert "main.py:20 was shown the CPU" in stderr and "npu, which has no float64" in stderr


def test_a_script_without_gates_reads_the_remedy():
    source = """
        import torch
        from support import npu

        npu.start()
        try:
            torch.ones(2, device="cuda" if torch.cuda.is_available() else "cpu") + torch.ones(2).cuda()
        except RuntimeError as error:
            print(error)
    """
    assert "--device cpu" in hosted(source, env=TESTS).stdout


def test_an_installed_package_that_asks_is_blamed_only_for_its_own_failure(tmp_path):
    library = "import torch\nHAS_GPU = torch.cuda.is_available()\ndef share(): return 1 / HAS_GPU"
    main = "import os, asking\nif os.fork(): os.wait(); 1 / 0\nasking.share()"
    write(tmp_path, {"site-packages/asking.py": library, "main.py": main})
    env = {"PYTHONPATH": tmp_path / "site-packages"}
    _, own, unrelated = run(OFFROAD, "run", tmp_path / "main.py", env=env, check=False).stderr.split(
        "Traceback"
    )
    assert "--device cpu" in own and "--device cpu" not in unrelated


def test_a_gpu_that_torch_cannot_use_counts_as_none():
    import torch

    why = "torch .* was built without CUDA"
    if torch.version.cuda:
        why = "the driver's CUDA library cannot be loaded"
    source = """
        import offroad, pytest, sys, torch
        torch.cuda.device_count = lambda: 1  # what NVML answers
        with pytest.raises(RuntimeError, match=f"cuda was asked for, but {sys.argv[1]}"):
            offroad.install(device="cuda")
        offroad.install()
        assert torch.ones(2).cuda().is_cpu and torch.ones(2, device="cuda").is_cpu
    """
    (line,) = [line for line in python(source, why).stderr.splitlines() if line.startswith("offroad:")]
    assert "the GPU is not used" in line and re.search(why, line)


@pytest.mark.parametrize(
    ("driver", "capabilities", "targets", "why"),
    [
        (12040, [(8, 6)], "sm_75 sm_80", "needs a driver for CUDA 13.0, and this one is for 12.4"),
        (13000, [(6, 1)], "sm_75 sm_80 compute_120", "no code for the card, which is sm_61"),
        (13000, [(12, 0)], "sm_80 sm_90", "sm_120"),
        (13000, [(12, 0)], "sm_80 compute_90", None),
        (13010, [(8, 9)], "sm_75 sm_86 sm_90a", None),
        (13000, [(6, 1), (9, 0)], "sm_90a", None),
        (None, [], "sm_90", None),
        (None, [(9, 0)], "sm_90", "the driver's CUDA library"),
    ],
)
def test_only_what_is_certain_rules_a_gpu_out(driver, capabilities, targets, why, monkeypatch):
    import torch

    from offroad.ops import _devices
    from offroad.probe import gpus, identity

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: targets, raising=False)
    monkeypatch.setattr(identity, "cuda_version", lambda: driver)
    monkeypatch.setattr(gpus, "cards", lambda: [gpus.Card("card", each) for each in capabilities])
    assert why in gpus.fault() if why else gpus.fault() is None
    assert _devices.count("cuda") == (why is None)
