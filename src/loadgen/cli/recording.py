"""From flags to a runner that writes the files that they name."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

from loadgen.cli.given import Given
from loadgen.cli.planning import make_plans
from loadgen.errors import LoadgenError
from loadgen.load.spool import Rows
from loadgen.reports.files import Outputs
from loadgen.reports.perf_analyzer.export import ProfileExport
from loadgen.reports.result_file import load_run
from loadgen.result import Run
from loadgen.run.record import Observer
from loadgen.run.runner import Runner


def checked_outputs(given: Given) -> Outputs:
    if "csv" not in given:
        given.idle("without -f", "verbose_csv")
    csv_path = Path(given["csv"]) if "csv" in given else None
    paths = [Path(path) for path in given.get("output", ())]
    export = given.get("profile_export_file")
    if export and any(os.path.realpath(path) == os.path.realpath(export) for path in (csv_path, *paths) if path):
        raise LoadgenError(f"--profile-export-file {export} is also named by -f or -o. Give each output its own name.")
    outputs = Outputs(csv_path, "verbose_csv" in given, paths)
    read = [
        *given.get("input_data", ()),
        *map(given.get, ("data_directory", "baseline", "request_intervals", "profile")),
    ]
    outputs.check(keep=[Path(path) for path in read if path])
    return outputs


class Recorder(Observer):
    """Checks the flags and the paths, and writes the files as each level ends. The stack finishes the export."""

    def __init__(self, given: Given, stack: ExitStack) -> None:
        plans, together = make_plans(given)
        self.outputs = checked_outputs(given)
        baseline = (given["baseline"], load_run(Path(given["baseline"]))) if "baseline" in given else None
        path = Path(given["profile_export_file"]) if "profile_export_file" in given else None
        self._export = stack.enter_context(closing(ProfileExport(path))) if path else None
        self.runner = Runner(plans, self, baseline, path.parent if path else None, together, given.arguments())
        for warning in given.warnings:
            self.runner.warn(warning, warning)

    def level_ended(self, run: Run, rows: Rows) -> None:
        try:
            if self._export is not None:
                self._export.add(run, rows)
        finally:
            self.outputs.write(run)
