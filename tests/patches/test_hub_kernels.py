"""`kernels.get_kernel`, with and without Hugging Face's package."""

import pytest
from patches import hub_checks
from support.checks import outcomes
from support.processes import OFFROAD, run, write


@pytest.mark.parametrize("name", hub_checks.check)
def test_with_the_real_package(name):
    outcome = outcomes(hub_checks)[name]
    assert outcome == "ok", outcome


WITHOUT = """
    import importlib.util, sys, pytest, torch
    from importlib.machinery import PathFinder
    from support.oracles import attend, close

    find = PathFinder.find_spec
    PathFinder.find_spec = lambda name, *rest: None if name == "kernels" else find(name, *rest)
    try:
        import kernels
    except ImportError:
        kernels = None
    assert kernels is None

    from kernels import get_kernel, has_kernel
    q, k, v = torch.randn(3, 1, 6, 2, 16, device="cuda")
    close(get_kernel("kernels-community/flash-attn3", version=1).flash_attn_func(q, k, v), attend(q, k, v))
    assert importlib.util.find_spec("kernels") is None and not has_kernel("kernels-community/activation")
    with pytest.raises(ImportError, match="pip install kernels"):
        get_kernel("kernels-community/activation")
    for other in ({"version": 3}, {"version": ">=0.1"}, {"revision": "7cb368cf"}):
        assert not has_kernel("kernels-community/flash-attn3", **other)
        with pytest.raises(ImportError, match="up to version 2, but not for its"):
            get_kernel("kernels-community/flash-attn3", **other)

    PathFinder.find_spec = find
    sys.path.insert(0, "own")
    import kernels
    assert kernels.get_kernel("kernels-community/flash-attn3") == "mine"
"""


def test_without_it_and_with_a_projects_own(tmp_path, pytestconfig):
    write(tmp_path, {"main.py": WITHOUT, "own/kernels/__init__.py": "def get_kernel(repo_id): return 'mine'"})
    run(OFFROAD, "run", "main.py", cwd=tmp_path, env={"PYTHONPATH": pytestconfig.rootpath / "tests"})
