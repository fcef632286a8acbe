"""Runs a command with a stand-in for the CUDA runtime, so that real CuPy and real Triton share "GPU" memory anywhere.

    python -m tests.cuda_stand_in python -m pytest -m gpu

It shows that handles, device numbers, offsets, sizes, values and the order of calls are right. It shows nothing about a
driver, streams, kernels or speed. It is for tests only, and loadgen knows nothing of it.

CuPy 12.3 is the last release that links to the runtime dynamically, so that is the one used, with the numpy 1 it needs.
"""

import hashlib
import os
import platform
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from loadgen.demo.cache import cached, unpack_wheel

RUNTIME = Path(__file__).with_name("runtime.c")
WHEELS = ("cupy-cuda12x==12.3.0", "fastrlock==0.8.3", "numpy==1.26.4")
UUIDS = ("GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", "GPU-bbbbbbbb-bb00-bbbb-bbbb-bbbbbbbbbbbb")  # As in runtime.c.
LOG = "STAND_IN_LOG"

_CUDART, _DRIVER = "libcudart.so.12", "libcuda.so.1"
_OPTIONAL = ("libcudnn", "libcutensor")  # CuPy imports without them.
_NO_EFFECT = ("__cuda", "cudaEvent", "cudaGetLastError", "cudaStreamDestroy", "cudaStreamWaitEvent")
_NOT_SUPPORTED = 801


class Event(NamedTuple):
    """A line of the log: context, malloc, free, open, close, or a name that starts with misuse."""

    at_ns: int
    pid: int
    name: str
    size: int


def is_active():
    return LOG in os.environ


def events(since_ns):
    """What every process has asked of the stand-in since this monotonic time, in order."""
    lines = (line.split() for line in Path(os.environ[LOG]).read_text().splitlines())
    return [Event(int(at), int(pid), name, int(size)) for at, pid, name, size in lines if int(at) >= since_ns]


def environment():
    """The variables that put a process and its children on the stand-in. It is built the first time."""
    tag = f"python{sys.version_info.major}.{sys.version_info.minor}-{platform.machine()}"
    packages = cached(f"cupy-12.3.0-{tag}", _download, _report)
    digest = hashlib.sha256(RUNTIME.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:8]
    built = cached(f"cuda-stand-in-{digest}-{tag}", lambda folder: _build(folder, packages), _report)
    return {"LD_PRELOAD": str(built / "memory.so"), "PYTHONPATH": f"{built}{os.pathsep}{packages}"}


def _report(line):
    if ":" not in line:
        sys.stderr.write(f"{line}\n")


def _download(folder):
    for wheel in WHEELS:
        unpack_wheel(wheel, folder, _report)


def _compile(library, *arguments):
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, *arguments], check=True)


def _symbols(kind, *libraries):
    return subprocess.check_output(["nm", "-D", kind, "--format=just-symbols", *libraries], text=True).split()


def _build(folder, packages):
    """Builds runtime.c, and a library of stubs for each CUDA library that CuPy's modules link to."""
    _compile(folder / "memory.so", RUNTIME)
    linked = defaultdict(set)
    for symbol in _symbols("--undefined-only", *packages.glob("cupy*/**/*.so")):
        name, _, library = symbol.partition("@")
        if name.startswith(("cu", "nvrtc", "__cuda")) and not library.startswith(_OPTIONAL):
            linked[library or _DRIVER].add(name)
    for library, names in linked.items():
        source, versions = folder / f"{library}.c", folder / f"{library}.map"
        source.write_text("\n".join(map(_stub, sorted(names))))
        versions.write_text(f"{library} {{ global: *; }};")
        queries = ["-DDEVICE_QUERIES", RUNTIME] if library == _CUDART else []
        _compile(folder / library, source, *queries, f"-Wl,-soname,{library},--version-script={versions}")
    # On LD_LIBRARY_PATH, Triton would find the stubs too. It gets no PYTHONPATH, so they are loaded from there.
    paths = f"(os.path.join(os.path.dirname(__file__), name) for name in {sorted(linked)})"
    (folder / "sitecustomize.py").write_text(f"import ctypes, os\nfor path in {paths}:\n    ctypes.CDLL(path)\n")


def _stub(name):
    """A weak definition, which gives way to any in runtime.c."""
    if name == "nvrtcGetErrorString":
        return f'const char *{name}() {{ return "the stand-in compiles no kernels"; }}'
    if name == "cuCtxGetCurrent":
        return f"int {name}(void **context) {{ *context = context; return 0; }}"
    return f"__attribute__((weak)) int {name}() {{ return {0 if name.startswith(_NO_EFFECT) else _NOT_SUPPORTED}; }}"
