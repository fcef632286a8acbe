"""From flags to a runner that writes the files that they name."""

from contextlib import ExitStack, closing
from pathlib import Path

from loadgen.cli.given import Given
from loadgen.cli.planning import make_plans
from loadgen.reporters.files import Outputs
from loadgen.reporters.profile_export import ProfileExport
from loadgen.reporters.result_file import load_run
from loadgen.result import Run
from loadgen.runner import Observer, Rows, Runner


def checked_outputs(given: Given) -> Outputs:
    if "csv" not in given:
        given.idle("without -f", "verbose_csv")
    csv_path = Path(given["csv"]) if "csv" in given else None
    outputs = Outputs(csv_path, "verbose_csv" in given, [Path(path) for path in given.get("output", ())])
    read = [*given.get("input_data", ()), given.get("baseline"), given.get("request_intervals")]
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
