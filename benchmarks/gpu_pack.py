"""Packs what `make test-gpu` needs for an x86-64 machine with a GPU and no network, in at most 60 MB.

    python -m benchmarks.gpu_pack dist/gpu-pack.tar.xz

There, it needs Python 3.12 with CuPy and numpy, a C compiler, and glibc 2.38 for perf_analyzer:

    tar xf gpu-pack.tar.xz && gpu-pack/run [PART...]
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from benchmarks.tools import PERF_ANALYZER_FOLDER, download_perf_analyzer, report
from loadgen.demo.fetch import Installation, download
from loadgen.errors import LoadgenError

ROOT = Path(__file__).resolve().parents[1]
PYTHON = "3.12"
MOST_BYTES = 60_000_000
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(35, 4, -1)]
PLATFORMS += [f"--platform=manylinux{alias}_x86_64" for alias in ("2014", "2010", "1")]
# CuPy brings numpy. The rest are for charts, comparisons and downloads, which no GPU check uses.
LEFT_OUT = {"numpy", "scipy", "pandas", "matplotlib", "pip"}
FOR_TESTS = {"h2", "hypothesis", "psutil", "pytest", "pytest-timeout", "pytest-xdist"}  # Of the dev extra.
RUN = """#!/bin/sh
# Runs `make test-gpu`'s command from this pack. PYTHON names another interpreter than python3.
pack=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$pack/loadgen/src:$pack/packages${PYTHONPATH:+:$PYTHONPATH}"
export LOADGEN_TRITON="$pack/triton" XDG_CACHE_HOME="$pack/cache"
cd "$pack/loadgen" && exec "${PYTHON:-python3}" -m benchmarks.gpu "$@"
"""


def add_source(folder: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def package_name(requirement: str) -> str:
    return re.split(r"[^-\w]", requirement)[0]


def add_packages(folder: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [each for each in project["dependencies"] if package_name(each) not in LEFT_OUT]
    wanted += [each for each in project["optional-dependencies"]["dev"] if package_name(each) in FOR_TESTS]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    subprocess.run([*pip, f"--python-version={PYTHON}", *PLATFORMS, f"--target={folder}", *wanted], check=True)
    for unwanted in (*folder.glob("numpy*"), folder / "bin"):  # The machine's CuPy must get the numpy it came with.
        shutil.rmtree(unwanted)
    # Debug symbols are most of some wheels.
    subprocess.run(["strip", "--strip-debug", *folder.glob("[!.]*/**/*.cpython-*.so")], check=True)


def add_triton(folder: Path) -> None:
    installation = Installation(folder, PYTHON)
    download(installation, report, f"--python-version={PYTHON}", *PLATFORMS)
    for library in folder.glob("triton/*.libs/libpython3-*"):  # It is for the stub of Python 3.13.
        library.unlink()
    for tests in list(installation.packages.glob("numpy/**/tests")):
        shutil.rmtree(tests, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path, help="the .tar.xz to write")
    archive = parser.parse_args().archive.absolute()
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        pack = Path(scratch, "gpu-pack")
        add_source(pack / "loadgen")
        add_packages(pack / "packages")
        add_triton(pack / "triton")
        download_perf_analyzer(pack / "cache/loadgen" / PERF_ANALYZER_FOLDER)
        (pack / "run").write_text(RUN)
        (pack / "run").chmod(0o755)
        report("Compressing")
        xz = "xz --threads=0 --x86 --lzma2=preset=6,dict=32MiB"
        subprocess.run(["tar", "-C", scratch, "-I", xz, "--sort=name", "-cf", archive, pack.name], check=True)
    size = archive.stat().st_size
    print(f"{archive}: {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        sys.exit(f"error: that is more than {MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    try:
        main()
    except (LoadgenError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
