"""Building C++, and the cache of what was built."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import OFFROAD, python, run

from offroad.jit import cache, toolchain


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def answer(number):
    return toolchain.load(f'extern "C" int answer() {{ return {number}; }}', []).answer()


def in_a_process(number):
    source = f'extern "C" int answer() {{ return {number}; }}'
    return int(
        python(f"from offroad.jit import toolchain; print(toolchain.load({source!r}, []).answer())").stdout
    )


def test_processes_share_a_build_and_replace_a_damaged_one():
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(in_a_process, [7] * 4)) == [7] * 4
    [path] = cache.folder().iterdir()
    built = path.stat().st_ino
    assert in_a_process(7) == 7 and path.stat().st_ino == built
    path.write_bytes(path.read_bytes()[:5000])
    assert in_a_process(7) == 7 and path.stat().st_size > 5000


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    for age, key in enumerate("ab"):
        os.utime(cache.keep(key, bytes(80)), (age, age))
    assert cache.find("a") and cache.keep("c", bytes(80))
    assert sorted(path.stem for path in cache.folder().iterdir()) == ["a", "c"]


def test_a_folder_that_others_can_write_to_is_not_used():
    cache.keep("a", b"code")
    assert cache.folder().stat().st_mode & 0o777 == 0o700
    cache.folder().chmod(0o777)
    assert cache.find("a") is None and answer(3) == 3 and cache.usage()[0] == 1


def test_a_failed_build_says_why():
    with pytest.raises(toolchain.BuildError, match=r"compiler failed.*undeclared_name"):
        answer("undeclared_name")
    with pytest.raises(toolchain.BuildError, match=r"undefined reference to .absent"):
        toolchain.load('[[gnu::visibility("hidden")]] int absent(); int f() { return absent(); }', [])


def test_doctor_shows_and_clears_the_cache():
    assert answer(1) == 1
    assert json.loads(run(OFFROAD, "doctor", "--json").stdout)["kernels"]["count"] == 1
    assert run(OFFROAD, "doctor", "--clear-kernels").stdout.endswith(": 1\n") and cache.usage() == (0, 0)
