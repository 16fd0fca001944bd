"""Builds an extension for the CPU: preprocess, rewrite, compile with each access instrumented, and link."""

import functools
import hashlib
import os
import platform
import re
import shlex
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from offroad.jit import cache, toolchain
from offroad.jit.cuda import features, headers, readings
from offroad.jit.cuda.extension import Extension, Unit
from offroad.jit.cuda.features import Refusal
from offroad.jit.cuda.joining import joined
from offroad.jit.cuda.rewrite import rewrite
from offroad.jit.cuda.tokens import Source, is_programs, parts_of

_HERE = Path(__file__).parent
_MOST_SECONDS = 3600
_REFUSED = b"refused: "
_COMMON = (
    *("-fPIC", "-w", "-pipe", "-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none"),
    "-fno-lto",  # the link would drop the instrumentation
)
# runtime/ answers the sanitizers' calls, and their own libraries are not linked. With `unreachable`, a function
# that lacks its `return` returns, as it does with nvcc, and is not taken for one that never gets there.
_FLAGS = (
    *(*_COMMON, "-std=gnu++20", "-O1", "-fwrapv", "-fno-thread-jumps", "-fpermissive"),
    "-fsanitize=thread,shift-exponent,float-cast-overflow,object-size,bounds,unreachable",
    "-fstack-protector-strong",
    "--param=tsan-instrument-func-entry-exit=0",
)
# Each check reads a thread-local. Arm does so this way by default.
_FAST_TLS = ("-mtls-dialect=gnu2",) * (platform.machine() == "x86_64")
_DECIDING = (
    *("include/*/*", "runtime/*", "arguments.py", "build.py", "device.py", "features.py"),
    *("headers.py", "joining.py", "readings.py", "rewrite.py", "tokens.py"),
)
_IN_SHARED_HEADER = ("torch", "prelude", "core", "vectors", "maths", "half", "threads", "api", "launch")
_MAY_COME_OF_JOINING = re.compile(
    r"redefin|redeclar|conflict|ambig|default argument|declared .extern|after inst"
)
_BEYOND_THE_SHARED_HEADER = re.compile(rb"torch::(nn|jit|autograd|fft|special|linalg|optim|class_)\b")
_NEEDS_MORE_OF_TORCH = re.compile(r"error: .*\b(torch|autograd|nn|jit|Variable)\b")


def why_not() -> str | None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "CUDA kernels run only on Linux, on x86-64 or 64-bit Arm"
    return None if toolchain.gcc() else "there is no g++ of version 11 or later, and Clang does not serve"


@functools.cache
def _torch() -> Path:
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


@functools.cache
def made_for() -> str:
    """What a built library can be loaded into."""
    return f"torch {metadata.version('torch')} on {sysconfig.get_config_var('SOABI')}"


@functools.cache
def _digest(*patterns: str) -> str:
    files = sorted(file for pattern in patterns for file in _HERE.glob(pattern))
    return _key([file.read_bytes() for file in files], _gcc("--version"), _gcc("-dumpmachine"), _FLAGS)


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _gcc(*arguments: object) -> str:
    return toolchain.run(*map(str, arguments), command=toolchain.gcc(), seconds=_MOST_SECONDS)


def _say(sentence: str) -> None:
    if sys.stderr is not None:
        print(f"offroad: {sentence}", file=sys.stderr, flush=True)


def library(extension: Extension) -> bytes:
    """From the cache if it can. It raises Refusal, and the cache keeps that too."""
    if why := why_not():
        raise Refusal(why)
    contents = [(unit.path.name, list(unit.files.values())) for unit in extension.units]
    linked = [Path(each).read_bytes() if os.path.isfile(each) else each for each in extension.link]
    key = _key(extension.name, contents, linked, made_for(), _digest(*_DECIDING))
    built = cache.read(key)
    if built is None:
        _require_checks()
        _say(f"building the CUDA extension {extension.name} for the CPU; later runs will use the cache")
        with tempfile.TemporaryDirectory(prefix="offroad-") as folder:
            build = _Build(extension, Path(folder))
            try:
                built = build.run()
            except Refusal as why:
                built = _REFUSED + str(why).encode()
            except toolchain.BuildError as error:
                built = _REFUSED + _explain(error).encode()
                if not re.search(r":\d+:\d+: error:", error.output):  # the machine's fault, perhaps
                    raise Refusal(_explain(error)) from None
        # A file that is included through a macro is not in the key.
        known = {file for unit in extension.units for file in unit.files}
        if all(file in known or file.is_relative_to(Path(folder).resolve()) for file in build.read):
            cache.keep(key, built)
    if built.startswith(_REFUSED):
        raise Refusal(built.removeprefix(_REFUSED).decode())
    return built


def _require_checks() -> None:
    """A wrapper, or a g++ that is built otherwise, could leave them out and say nothing."""
    store, assembly = "void f(int* p) { *p = 1; }", ""
    with suppress(toolchain.BuildError):
        assembly = toolchain.run(*_FLAGS, "-S", "-o-", "-xc++", "-", source=store, command=toolchain.gcc())
    if "__tsan_write4" not in assembly:
        raise Refusal(
            f"{shlex.join(toolchain.gcc())} does not do -fsanitize=thread, by which races are found"
        )


def _explain(error: toolchain.BuildError) -> str:
    missing = re.search(r"^(.+?:\d+):\d+: fatal error: (\S+): No such file", error.output, re.MULTILINE)
    if missing and (feature := features.of_header(missing[2])):
        return f"it uses {feature} at {missing[1]}, which offroad does not run"
    return str(error)


class _Build:
    def __init__(self, extension: Extension, folder: Path) -> None:
        self.extension, self.folder = extension, folder
        self.needs_whole_torch = any(map(_BEYOND_THE_SHARED_HEADER.search, extension.texts))
        self.read: set[Path] = set()
        headers.write(folder / "include")
        torchs = (_torch() / "include", _torch() / "include/torch/csrc/api/include")
        systems = (f"-isystem{each}" for each in (*torchs, sysconfig.get_path("include")))
        self.flags = (*_FLAGS, f"-I{folder / 'include'}", f"-I{headers.INCLUDE}", *systems)

    def run(self) -> bytes:
        jobs = os.environ.get("MAX_JOBS", "")
        with ThreadPoolExecutor(int(jobs) if jobs.isdigit() and int(jobs) else _most_jobs()) as pool:
            runtime = pool.submit(self.runtime)
            libraries = []
            if any(unit.needs_torch for unit in self.extension.units):
                self.shared_header()
                libraries = [f"-L{_torch() / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
            objects = self.objects(pool)
        built = self.folder / "built.so"
        # The runtime comes first, so that it keeps its own copies of templates, which are not instrumented.
        # Files may each define a device function of one name, and have inlined it.
        linking = ("-shared", "-s", "-Wl,--allow-multiple-definition,--wrap=__stack_chk_fail")
        _gcc(*linking, "-o", built, runtime.result(), *objects, *libraries, *self.extension.link)
        return built.read_bytes()

    def runtime(self) -> Path:
        key, path = _digest("build.py", "runtime/*", "include/offroad/core.h"), self.folder / "runtime.o"
        if (kept := cache.read(key)) is None:
            # In an older dialect it would borrow the extension's std::string, which is instrumented.
            source = _HERE / "runtime/runtime.cpp"
            _gcc(
                *_COMMON, *_FAST_TLS, "-std=gnu++20", "-O2", f"-I{headers.INCLUDE}", "-c", source, "-o", path
            )
            cache.keep(key, path.read_bytes())
        else:
            path.write_bytes(kept)
        return path

    def shared_header(self) -> None:
        header = self.folder / "shared.h"
        header.write_text("#include <offroad/torch.h>\n")

        def precompile(path: Path) -> None:
            _say("precompiling torch's headers, which is done once")
            _gcc(*self.flags, "-xc++-header", header, "-o", path)

        # It remembers where the headers were, so each environment has its own.
        ours = _digest(*(f"include/offroad/{name}.h" for name in _IN_SHARED_HEADER))
        if kept := cache.header(_key(ours, made_for(), _torch(), _HERE), precompile):
            (self.folder / "shared.h.gch").symlink_to(kept)

    def objects(self, pool: ThreadPoolExecutor) -> list[Path]:
        units = self.extension.units
        texts = dict(zip(units, pool.map(self.preprocess, units), strict=True))
        together = [unit for unit in units if unit.needs_torch]
        done = []
        if len(together) > 1 and (text := joined([texts[unit] for unit in together], str(headers.INCLUDE))):
            try:
                done.append(self.compile(text, self.folder / "joined.o"))
                units = tuple(unit for unit in units if unit not in together)
            except toolchain.BuildError as error:
                if not _MAY_COME_OF_JOINING.search(str(error)) and not _NEEDS_MORE_OF_TORCH.search(
                    str(error)
                ):
                    raise
        return [*done, *pool.map(self.compile_alone, units, map(texts.get, units))]

    def path(self, unit: Unit, suffix: str) -> Path:
        return self.folder / f"{self.extension.units.index(unit)}{suffix}"

    def compile_alone(self, unit: Unit, text: str) -> Path:
        try:
            return self.compile(text, self.path(unit, ".o"))
        except toolchain.BuildError as error:
            if not (unit.needs_torch and _NEEDS_MORE_OF_TORCH.search(str(error))):
                raise
        return self.compile(self.preprocess(unit, whole_torch=True), self.path(unit, ".o"))

    def compile(self, text: str, output: Path, adds_typename: bool = False) -> Path:
        source, rewritten = Source(text, str(headers.INCLUDE)), output.with_suffix(".ii")
        rewritten.write_text(rewrite(source, adds_typename), errors="surrogateescape")
        try:
            _gcc(*_FLAGS, "-fmax-errors=1", "-c", rewritten, "-o", output)
        except toolchain.BuildError as error:
            if adds_typename or "is parsed as a non-type" not in str(error):
                raise
            return self.compile(text, output, adds_typename=True)
        return output

    def preprocess(self, unit: Unit, whole_torch: bool = False) -> str:
        if not (unit.is_cuda and any(b"__CUDA_ARCH__" in text for text in unit.files.values())):
            return self.reading(unit, whole_torch)
        for_device = self.reading(unit, whole_torch, "#undef __host__")
        for_host = self.reading(unit, whole_torch, "#undef __host__", "#undef __CUDA_ARCH__")
        return readings.merged(for_device, for_host, str(headers.INCLUDE))

    def reading(self, unit: Unit, whole_torch: bool, *directives: str) -> str:
        whole_torch |= self.needs_whole_torch and unit.needs_torch
        lines = [
            '#include "shared.h"' if unit.needs_torch else "#include <offroad/prelude.h>",
            *["#define OFFROAD_WHOLE_TORCH", "#include <torch/extension.h>"] * whole_torch,
            *["#define OFFROAD_CU"] * unit.is_cuda,
            "#include <offroad/source.h>",
            f"#define TORCH_EXTENSION_NAME {self.extension.name}",
            "#define TORCH_API_INCLUDE_EXTENSION_H",
            *directives,
            *unit.directives,
            *['extern "C" {'] * (unit.path.suffix == ".c"),
            f'#include "{unit.path}"',
            *["}"] * (unit.path.suffix == ".c"),
        ]
        wrapper, text = self.path(unit, ".cpp"), self.path(unit, ".txt")
        wrapper.write_text("\n".join([*lines, ""]))
        folders = (f"-I{folder}" for folder in unit.folders)
        _gcc(
            *self.flags, *folders, "-E", "-fpch-preprocess", "-ftrack-macro-expansion=0", wrapper, "-o", text
        )
        result = text.read_text(errors="surrogateescape")
        files = {file for marker, file, _ in parts_of(result) if is_programs(marker, str(headers.INCLUDE))}
        self.read.update(Path(file).resolve() for file in files if not file.startswith("<"))
        return result


def _most_jobs() -> int:
    """A compiler with torch's headers takes up to 2 GiB."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory >> 31))
