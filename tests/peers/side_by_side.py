"""Runs perf_analyzer and then loadgen with the same flags, against a server that records what it receives."""

import csv
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tools import perf_analyzer


@dataclass
class Ran:
    received: list
    kind: str  # As the text names it.
    rows: list  # Of the CSV.
    export: dict


def side_by_side(flags, folder, take_records, *more):
    """What each tool did, perf_analyzer first. Both must succeed, and agree on the kind and the CSV's columns."""
    runs = []
    for program in (perf_analyzer(), [sys.executable, "-m", "loadgen"]):
        out = Path(tempfile.mkdtemp(dir=folder))
        command = [*program, *flags.split(), *more, "-f", out / "out.csv", "--profile-export-file", out / "export.json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr[-2000:]
        rows = list(csv.reader((out / "out.csv").read_text().splitlines()))
        export = json.loads((out / "export.json").read_text(errors="replace"), strict=False)
        runs.append(Ran(take_records(), re.search(r"Service Kind: (\w+)", done.stdout)[1], rows, export))
    theirs, ours = runs
    assert (ours.kind, ours.export["service_kind"]) == (theirs.kind, theirs.export["service_kind"])
    assert ours.rows[0] == [*theirs.rows[0], "Status"]
    return theirs, ours


def taking(records):
    """A `take_records` for a list that a server appends to."""

    def take():
        taken, records[:] = records[:], []
        return taken

    return take
