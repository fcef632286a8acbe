"""From flags to a Runner and its output files: what the command line and `loadgen.run` share."""

import os
from pathlib import Path

from loadgen.errors import LoadgenError
from loadgen.options import BY_NAME, GROUPS
from loadgen.planning.flags import Flags
from loadgen.planning.plans import make_plans
from loadgen.reports.files import Outputs
from loadgen.reports.result_file import load_run
from loadgen.run.progress import Progress
from loadgen.run.runner import Runner


def make_outputs(flags: Flags) -> Outputs:
    """The files that the flags name, each checked to be writable and not to be one of the run's inputs."""
    if "csv" not in flags:
        flags.ignore("without -f", "verbose_csv")
    csv_path, export = (Path(flags[name]) if name in flags else None for name in ("csv", "profile_export_file"))
    paths = [Path(path) for path in flags.get("output", ())]
    if export and any(os.path.realpath(path) == os.path.realpath(export) for path in (csv_path, *paths) if path):
        raise LoadgenError(f"--profile-export-file {export} is also named by -f or -o. Give each output its own name.")
    read = [flags["profile"]] if "profile" in flags else []
    for name, value in flags.items():
        if (option := BY_NAME[name]).path and option not in GROUPS["Reports"]:
            read += value if option.multiple else [value]
    outputs = Outputs(csv_path, "verbose_csv" in flags, paths, export)
    outputs.check(keep=[Path(path) for path in read])
    return outputs


def make_runner(flags: Flags, progress: Progress) -> Runner:
    plans, together = make_plans(flags)
    baseline = (flags["baseline"], load_run(Path(flags["baseline"]))) if "baseline" in flags else None
    spool_folder = Path(flags["profile_export_file"]).parent if "profile_export_file" in flags else None
    runner = Runner(plans, progress, baseline, spool_folder, together, flags.arguments())
    for warning in flags.warnings:
        runner.warn(warning, warning)
    return runner
