import sys

from support import processes


def test_on_the_emulated_npu():
    result = processes.run(
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *sorted(processes.ROOT.glob("tests/npu/test_*.py")),
        cwd=processes.ROOT,
    )
    assert " passed" in result.stdout
