"""Installs other people's programs into loadgen's cache, and runs them. One that cannot be had fails its tests."""

import hashlib
import os
import platform
import signal
import subprocess
import sys
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.tools import report
from loadgen.demo.cache import cached


def python_environment(name, *arguments):
    """The bin folder of a virtual environment, given these arguments of `pip install`. Pin every requirement."""

    def fill(folder, final):
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", f"--python={folder / 'bin/python'}", "install", "--quiet"]
        subprocess.run([*pip, "--disable-pip-version-check", *arguments], check=True)
        for script in (folder / "bin").iterdir():
            if script.is_file() and not script.is_symlink() and os.fsencode(folder) in (text := script.read_bytes()):
                script.write_bytes(text.replace(os.fsencode(folder), os.fsencode(final)))

    return _installed(f"{name}-python{sys.version_info.major}.{sys.version_info.minor}", arguments, fill)


def pinned_environment(name):
    """As python_environment, from what `pip freeze` wrote to pins/NAME.txt."""
    return python_environment(name, *(Path(__file__).parent / f"pins/{name}.txt").read_text().split())


def conda_environment(name, *packages):
    """The bin folder of a prefix that holds these packages of conda-forge."""

    def fill(folder, final):
        folder.rmdir()  # micromamba makes it.
        command = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
        subprocess.run([*command, f"--prefix={folder}", f"--relocate-prefix={final}", *packages], check=True)

    return _installed(name, packages, fill)


def _installed(name, contents, fill):
    """The cache fills a draft and then moves it, so `fill` is told both places. New contents get a new folder."""
    name = f"{name}-{platform.machine()}-{hashlib.sha256(' '.join(contents).encode()).hexdigest()[:8]}"
    return cached(name, lambda draft: fill(draft, draft.parents[1] / name), report) / "bin"


@contextmanager
def running(command, log, ready, timeout_s=90, **options):
    """Runs a server until the block ends, with its output in `log`. The block begins once `ready()` is true."""
    with log.open("wb") as out:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True, **options
        )
    try:
        deadline = time.monotonic() + timeout_s
        while not ready():
            assert process.poll() is None and time.monotonic() < deadline, f"it did not start:\n{log.read_text()}"
            time.sleep(0.1)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def private_network():
    """A network with only its own loopback. Yields the words that, put before a command, run it in there.

    Root is not needed, since a user namespace comes with it.
    """
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as holder:
        assert holder.stdout.readline() == b"up\n", "a network namespace needs util-linux, iproute2 and user namespaces"
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
