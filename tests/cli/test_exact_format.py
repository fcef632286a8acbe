"""--format perf_analyzer, for scripts that read by position. tests/peers holds it against the real program."""

import re
import subprocess
import sys
from pathlib import Path

from tests.load.running import arguments, run_here

SUMMARY = r"Concurrency: 1, throughput: [\d.]+ infer/sec, latency (\d+) usec"
FLAGS = "-m paced --request-count 5 -f r.csv -o run.json --require mean<60s --max-in-flight 3"


def test_under_the_name_perf_analyzer_a_log_ends_with_the_summary_and_a_row_with_p99(triton, tmp_path):
    (link := tmp_path / "perf_analyzer").symlink_to(Path(sys.executable).with_name("loadgen"))
    command = [link, *arguments(triton, FLAGS)]
    log = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert re.fullmatch(SUMMARY, log.splitlines()[-1]), log
    assert "Checks:" in log and "warning: --max-in-flight" in log
    header, row = (line.split(",") for line in (tmp_path / "r.csv").read_text().splitlines())
    assert header[-1] == "p99 latency"
    assert [*map(float, row)][-1] == int(re.search(r"p99 latency: (\d+)", log)[1])


def test_our_lines_go_to_standard_error_also_in_a_report_from_a_file(triton, tmp_path):
    live = run_here(tmp_path, *arguments(triton, FLAGS), "--format", "perf_analyzer")
    again = run_here(tmp_path, "report", "run.json", "--format", "perf_analyzer", "-f", "again.csv")
    assert again.out == live.out
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "r.csv").read_text()
    for outcome in (live, again):
        for ours in ("Latency runs from", "Left out of the figures", "Checks:"):
            assert ours in outcome.err and ours not in outcome.out
