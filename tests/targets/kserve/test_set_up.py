"""All is imported, attached and initialised before the clock starts, and a worker unmaps what it has attached."""

import json
import os
from pathlib import Path

import pytest

from tests import cuda_stand_in
from tests.client.helpers import KINDS

# Runs first in each Python process. It notes each import and mmap, and when a worker starts and ends a level.
WATCHER = """
import functools, os, runpy, sys, time

for other in OTHERS:
    runpy.run_path(other)
log = os.open(os.path.join(os.path.dirname(__file__), "events"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def note(what):
    os.write(log, f"{time.monotonic_ns()} {os.getpid()} {what}\\n".encode())

def noting(method):
    @functools.wraps(method)
    def noted(*arguments, **options):
        note(method.__name__)
        return method(*arguments, **options)
    return noted

def watch(event, arguments):
    worker = getattr(sys.modules.get("loadgen.load.worker"), "Worker", None)
    if worker and not hasattr(worker.start, "__wrapped__"):
        worker.start, worker.end = noting(worker.start), noting(worker.end)
    if event in ("import", "mmap.__new__"):
        note(f"{event}:{arguments[0]}")

sys.addaudithook(watch)
"""

PATHS = {
    "counted": ["-i", "grpc", "--request-count", 8],
    "validated": ["-i", "http", "--input-data", "d.json", "--duration", 0.2],
    "exported": ["-i", "grpc", "--streaming", "--profile-export-file", "export.json", "--duration", 0.2],
    "copied": ["-i", "http", "--shared-memory-use", "copy", "--vary-inputs", "--request-count", 8],
    "registered": ["-i", "grpc", "--shared-memory-use", "register", "--request-count", 8],
    "registered at a rate": [
        "-i",
        "http",
        "--shared-memory-use",
        "register",
        "--request-rate-range",
        50,
        "--request-count",
        8,
    ],
    "tritonclient, gRPC": ["-i", "grpc", "--client", "tritonclient", "--input-data", "d.json", "--request-count", 8],
    "tritonclient, HTTP": ["-i", "http", "--client", "tritonclient", "--input-data", "d.json", "--request-count", 8],
}


@KINDS
@pytest.mark.parametrize("path", PATHS)
def test_nothing_is_set_up_on_the_clock(triton, loadgen, tmp_path, cuda_events, kind, path):
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    others = [str(file) for folder in folders for file in Path(folder).glob("sitecustomize.py")]
    (tmp_path / "watcher").mkdir()
    (tmp_path / "watcher/sitecustomize.py").write_text(WATCHER.replace("OTHERS", repr(others)))
    (tmp_path / "d.json").write_text(json.dumps({"data": [{"IN": [1] * 4}], "validation_data": [{"OUT": [1] * 4}]}))
    flags = PATHS[path]
    outcome = loadgen(
        *("-m", "quick", "-u", triton.url(flags[1]), "--shared-memory", kind, "--workers", 1, *flags),
        env={"PYTHONPATH": os.pathsep.join([str(tmp_path / "watcher"), *folders])},
    )
    assert outcome.code in (0, 2), outcome.err

    events = [line.split() for line in (tmp_path / "watcher/events").read_text().splitlines()]
    ((start_ns, worker),) = [(int(at_ns), pid) for at_ns, pid, what in events if what == "start"]
    end_ns = min(int(at_ns) for at_ns, _, what in events if what == "end" and int(at_ns) > start_ns)
    late = [what for at_ns, _, what in events if start_ns < int(at_ns) < end_ns]
    own_regions = "register" in flags  # Mapping those is what that mode measures.
    assert [what for what in late if not (own_regions and what.startswith("mmap"))] == []
    if kind == "cuda" and cuda_stand_in.is_active():
        calls = [event for event in cuda_events() if event.pid == int(worker)]
        before = [event.name for event in calls if event.at_ns < start_ns]
        after = [event.name for event in calls if event.at_ns > start_ns]
        assert before[0] == "context" and not {"context", "open"} & set(after)
        assert after.count("close") == before.count("open") and after.count("free") == after.count("malloc")
