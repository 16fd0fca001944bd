"""With `auto`, which programs have their own way without CUDA, and so stay as they are."""

import ast
import json
import textwrap

import pytest
from support.processes import OFFROAD, run, write

from offroad.redirect import handlers

NAME = "print('GPU:', torch.cuda.get_device_name(0))"
# The body of a function, and whether it has asked for CUDA by its end.
CASES = {
    f"try: {NAME}\nexcept Exception: print('none')": False,
    f"try: {NAME}\nexcept Exception as error: print(error)\nwork()": False,
    "try: describe()\nexcept Exception as error: logging.warning(error)\nwork()": False,
    "name = None\ntry: name = torch.cuda.get_device_name()\nexcept Exception: print('none')\nprint(name)": False,
    "try: move(model)\nexcept (AssertionError, RuntimeError): model.float()": False,
    "try: [move(each) for each in (model,)]\nexcept Exception: pass": False,
    "try: move(model)\nexcept Exception: print('no GPU')\nprint(work())": False,
    "try: model.cuda()\nexcept Exception as error: print(error)\nwork()": False,
    "with contextlib.suppress(Exception): move(model)": False,
    "try: reraise()\nexcept Exception: work()": False,
    "try: translate()\nexcept KeyError: work()": False,
    "try: assert torch.cuda.is_available(); move(model)\nexcept AssertionError: print('on the CPU')\nwork()": False,
    "try: torch.nn.parallel.data_parallel(model, torch.ones(2), [0])\nexcept RuntimeError: work()": False,
    "try: move(model)\nexcept Exception as error: print(error)\nwork()": False,
    "try: model.cuda()\nexcept RuntimeError: model.float()": False,
    "try: model.cuda()\nexcept ERRORS: model.float()": False,
    "try: model.cuda()\nexcept* Exception: model.float()": False,
    "with optional(): describe()\nwork()": False,
    "try: model.cuda()\nexcept Exception: print('no GPU, or out of memory'); model.cpu()": False,
    "try: return torch.cuda.get_device_name()\nexcept Exception as error: return str(error)": False,
    "try: torch.ones(1).cuda(); return True\nexcept Exception as error: print(error); return False": False,
    "try: name = torch.cuda.get_device_name()\nexcept Exception: print('none')\nfor name in 'ab':\n    print(name)": False,
    # These handlers only report a failure.
    "try: infer()\nexcept Exception as error: print(error); work(); sys.exit(1)": True,
    "try: infer()\nexcept Exception as error: print(error); status = 1; sys.stdout.flush()": True,
    "for file in 'ab':\n    try: model.cuda()(torch.ones(2))\n    except Exception: print(file)\nwork()": True,
    "try: return {'out': model.to('cuda')(torch.ones(2))}\nexcept Exception as error: return {'error': error}": True,
    "try: move(model)\nexcept Exception: logging.exception('failed')": True,
    "try: describe(); move(model)\nexcept Exception as error: print(error); return 1\nreturn 0": True,
    "try: infer()\nexcept Exception as error: print(error)\nwork()": True,
    "failed = 0\ntry: move(model)\nexcept Exception: failed += 1\nprint(failed)": True,
    "try: loaded = model.cuda()\nexcept Exception: print('no GPU')\nloaded.eval()": True,
    "loaded = None\ntry: loaded = model.cuda()\nexcept Exception as error: print(error)\nprint(loaded)": True,
    "try: move(model)\nexcept RuntimeError as error:\n    if 'out of memory' not in str(error): raise\n    work()": True,
    "try: move(model)\nexcept KeyError: work()": True,
    "try: translate()\nexcept AssertionError: work()": True,
    "try: leave()\nexcept Exception: work()": True,
    "try:\n    def later(): move(model)\nexcept Exception: work()\nlater()": True,
    NAME: True,
    # So has one that passes a gate which would have ended it.
    "assert torch.cuda.is_available()": True,
    "if model and torch.cuda.device_count() < 1: raise ValueError": True,
    "assert torch.cuda.is_available() or model": False,
    "gpus = 0\nassert torch.cuda.device_count() >= gpus": False,
}
PROGRAM = """
import contextlib, json, logging, sys, warnings
import offroad, torch

model = torch.nn.Linear(2, 2)

def work():
    return model(torch.ones(2))

def move(model):
    return model.cuda()

def infer():
    move(model)
    work()

ERRORS = (AssertionError, RuntimeError)

@contextlib.contextmanager
def optional():
    try: yield
    except Exception: pass

def describe():
    print(torch.cuda.get_device_properties(0).name)

def reraise():
    try: move(model)
    except Exception: print("failed"); raise

def translate():
    try: move(model)
    except Exception: raise KeyError("no")

def leave():
    try: move(model)
    except Exception: sys.exit(1)

def has_asked(case):
    offroad.uninstall()
    offroad.install()
    # In a thread, so that the case is all the work there is.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(case).result()
    return torch.cuda.device_count() == 1

from concurrent.futures import ThreadPoolExecutor
cases = []
{cases}
print(json.dumps([has_asked(case) for case in cases]))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = "\n".join(f"@cases.append\ndef case():\n{textwrap.indent(body, '    ')}" for body in CASES)
    folder = write(tmp_path_factory.mktemp("fallbacks"), {"main.py": PROGRAM.format(cases=cases)})
    last_line = run(OFFROAD, "run", folder / "main.py").stdout.splitlines()[-1]
    return dict(zip(CASES, json.loads(last_line), strict=True))


@pytest.mark.parametrize("body", CASES)
def test_has_asked(body, outcomes):
    assert outcomes[body] == CASES[body]


def test_a_logged_probe_leaves_autocast_idle(tmp_path):
    source = f"""
        import torch
        def log():
            try:
                {NAME}
            except Exception:
                print("no GPU")
        log()
        x = torch.full((4, 4), 300.0)
        with torch.autocast("cuda"):
            print((x @ x).dtype, (x @ x)[0, 0].item())
    """
    result = run(OFFROAD, "run", write(tmp_path, {"main.py": source}) / "main.py")
    assert result.stdout == "no GPU\ntorch.float32 360000.0\n" and "offroad:" not in result.stderr


COUNTING = """
import threading, torch, torch.multiprocessing as mp

def worker(rank):
    print("worker", torch.ones(1, device=rank).item(), flush=True)

if __name__ == "__main__":
    count = torch.cuda.device_count()
    {}
"""


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ("mp.spawn(worker, nprocs=count)", "started no workers"),
        (
            "for rank in range(count): threading.Thread(target=worker, args=[rank]).start()",
            "started no workers",
        ),
        ("worker(count and 0 if count else [][0])", "failed"),
        ("worker(0) if count else __import__('sys').exit(3)", "failed"),
        ("raise SystemExit(worker(0) if count else 'no GPU')", "failed"),
    ],
    ids=["spawn", "threads", "raises", "exits", "raises SystemExit"],
)
def test_a_program_that_counts_first_is_advised_to_name_the_device(ending, outcome, tmp_path):
    script = write(tmp_path, {"main.py": COUNTING.format(ending)}) / "main.py"
    result = run(OFFROAD, "run", script, check=False)
    [line] = [line for line in result.stderr.splitlines() if line.startswith("offroad:")]
    assert f"main.py:8, and {outcome}" in line and "--device cpu" in line and result.stdout == ""
    named = run(OFFROAD, "run", "--device", "cpu", script)
    assert (named.stdout, named.stderr) == ("worker 1.0\n", "")


@pytest.mark.parametrize(
    ("source", "is_advised"),
    [
        ("on_gpu = torch.cuda.is_available(); 1 / on_gpu", True),
        ("print(torch.cuda.is_available(), torch.cuda.device_count()); sys.exit()", False),
        ("assert torch.cuda.is_available(); 1 / 0", False),
    ],
    ids=["told and fails", "told and works", "not told"],
)
def test_advice_needs_a_refusal_and_a_failure(source, is_advised):
    result = run(OFFROAD, "run", "-c", f"import sys, torch\n{source}", check=False)
    assert ("--device cpu" in result.stderr) == is_advised


def test_a_named_device_has_been_asked_for_from_the_first_line():
    source = """
import torch
layer = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
with torch.autocast("cuda", dtype=torch.bfloat16):
    print(torch.cuda.device_count(), layer(torch.ones(2, dtype=torch.float16)).dtype)
wrapped = torch.nn.DataParallel(layer)
assert wrapped(torch.ones(2).bfloat16().to(wrapped.device_ids[0])).device == wrapped.src_device_obj
torch.cuda.manual_seed(5)
assert torch.cuda.initial_seed() == 5
"""
    assert run(OFFROAD, "run", "--device", "cpu", "-c", source).stdout == "1 torch.bfloat16\n"


@pytest.mark.parametrize(
    "guard",
    [
        "pytest.raises((KeyError, OSError))",
        "self.assertRaisesRegex(KeyError, 'a')",
        "suppress(OSError, KeyError)",
    ],
)
def test_a_with_statement_catches_only_the_errors_that_it_names(guard):
    [found] = handlers.guards(ast.parse(f"with {guard}: pass"))
    assert found.handler_of(["KeyError"]) and not found.handler_of(["AssertionError"])
