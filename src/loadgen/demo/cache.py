"""A cache of unpacked wheels, safe against an interrupted or concurrent download."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from loadgen.errors import LoadgenError

Progress = Callable[[str], None]


def cached(name: str, fill: Callable[[Path], None], progress: Progress) -> Path:
    """The cache's folder of this name, which `fill` writes the first time. It exists only once it is whole."""
    import fcntl  # Windows has none, and must get as far as being told that Triton does not run there.

    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "loadgen"
    folder = root / name
    if folder.is_dir():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / f"{name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                progress(f"Waiting for another download of {name}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                for abandoned in root.glob(f"{name}.partial-*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
                with tempfile.TemporaryDirectory(prefix=f"{name}.partial-", dir=root) as partial:
                    draft = Path(partial, name)
                    draft.mkdir()
                    fill(draft)
                    draft.rename(folder)
    except OSError as error:
        raise LoadgenError(
            f"cannot write {name} to the cache in {root}: {error}.\n"
            "Set XDG_CACHE_HOME to a folder that you can write to and that has room."
        ) from error
    return folder


def unpack_wheel(requirement: str, target: Path, progress: Progress, *options: str) -> None:
    """Unpacks one wheel, without its dependencies. pip gets it, so the user's index, proxy and login apply."""
    label = requirement.replace("==", " ")
    progress(f"Downloading {label}")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as downloads:
        command = [sys.executable, "-m", "pip", "download", requirement, "--no-deps", "--only-binary=:all:", *options]
        command += [f"--dest={downloads}", "--progress-bar=raw", "--no-input", "--disable-pip-version-check"]
        chatter = []
        with subprocess.Popen(
            command,
            env=os.environ | {"TMPDIR": downloads},  # What a killed pip leaves goes with the partial folder.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as pip:
            assert pip.stdout
            try:
                for line in pip.stdout:
                    if counts := re.match(r"Progress (\d+) of (\d+)", line):
                        done_mb, total_mb = (int(count) / 1e6 for count in counts.groups())
                        total = f" of {total_mb:.0f}" if total_mb else ""
                        progress(f"Downloading {label}: {done_mb:.0f}{total} MB")
                    else:
                        chatter.append(f"  {line}")
            except BaseException:
                pip.kill()
                raise
        if pip.returncode:
            raise LoadgenError(
                f"pip could not download {label}:\n{''.join(chatter[-10:])}"
                "Check the network and pip's index settings (pip config list), then try again."
            )
        progress(f"Unpacking {label}")
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            wheel.extractall(target)
