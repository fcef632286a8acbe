"""Thresholds, comparisons, searches and profiles, from the command line against real Triton."""

import json
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pandas
import pytest

from loadgen.reports.frame import to_frame
from loadgen.reports.result_file import load_run
from tests.support import echo

PROFILES = Path(__file__).parents[2] / "profiles"


def test_a_gate_that_holds_passes_and_every_report_can_be_made_again(loadgen, triton, tmp_path):
    gates = ["--require", "P50 < 0.1 S", "--require", "throughput>=20", "--require", "errors<=0%"]
    names = ["run.json", "gate.xml", "summary.md", "table.csv"]
    done = loadgen("-m", "paced", "-u", triton.http, "--request-count", 200, *gates, *(f"-o{name}" for name in names))
    assert done.code == 0, done.out + done.err
    cases = list(ElementTree.parse(tmp_path / "gate.xml").iter("testcase"))
    assert sum("concurrency 1" in case.get("name") for case in cases) == 4
    assert not any(case.find("failure") is not None for case in cases)

    again = loadgen("report", "run.json", *(f"-oagain-{name}" for name in names))
    assert (again.code, again.out) == (0, done.out)
    assert load_run(tmp_path / "again-run.json") == load_run(tmp_path / "run.json")
    for name in names[1:]:
        assert (tmp_path / f"again-{name}").read_text() == (tmp_path / name).read_text()
    written, frame = pandas.read_csv(tmp_path / "table.csv"), to_frame(load_run(tmp_path / "run.json"))
    assert list(written.columns) == list(frame.columns)
    assert written.iloc[0]["model"] == frame.iloc[0]["model"] == "paced"


@pytest.mark.parametrize(("threshold", "code", "words"), [("p50<5ms", 1, "FAILED"), ("p99<1s", 4, "it needs 1,000")])
def test_a_gate_fails_or_stays_undecided(loadgen, triton, threshold, code, words):
    done = loadgen("-m", "paced", "-u", triton.http, "--request-count", 120, "--require", threshold)
    assert done.code == code
    assert words in done.out


def test_a_slower_version_regresses_against_a_baseline_and_in_compare(loadgen, triton, tmp_path):
    flags = ["-m", "versioned", "-u", triton.http, "--request-count", 100, "--repeat", 3, "--metric", "p50"]
    assert loadgen(*flags, "-x", 1, "-o", "base.json").code == 0
    during = loadgen(*flags, "-x", 2, "--baseline", "base.json", "-o", "new.json")
    after = loadgen("compare", "base.json", "new.json", "--metric", "p50", "-o", "summary.md")
    assert (during.code, after.code) == (1, 1), during.out + after.out
    assert "REGRESSED p50" in during.out and "REGRESSED p50" in after.out
    assert "regressed" in (tmp_path / "summary.md").read_text()
    assert loadgen("compare", "new.json", "base.json", "--metric", "p50").code == 0

    before = triton.stats("versioned")["inference_count"]
    other = loadgen(*flags, "--concurrency-range", 2, "--baseline", "base.json")
    lost = loadgen(*flags, "--baseline", "base.json", "-o", "base.json")
    assert (other.code, lost.code) == (99, 99)
    assert "would be lost" in lost.err
    assert triton.stats("versioned")["inference_count"] == before


def test_versus_takes_two_targets_in_turns(loadgen, triton, tmp_path):
    flags = ["-u", triton.http, "--request-count", 50, "--metric", "p50", "-o", "run.json"]
    done = loadgen("-m", "versioned", "-x", 1, "--versus", "versioned:2", *flags)
    assert done.code == 1, done.out + done.err
    run = load_run(tmp_path / "run.json")
    assert [level.server.version for level in run.levels] == list("12211221")
    assert [change.verdict for change in run.comparison.changes] == ["regressed"]


def test_the_capacity_profile_finds_a_concurrency_and_confirms_it(loadgen, own_triton, tmp_path):
    # One request takes 50 ms and a little, so two in flight meet 149 ms and three cannot.
    server = own_triton({"paced": echo(sleep_ms=50)})
    flags = ["--slo", "p50<149ms", "--concurrency-range", "2:4", "-p", 800, "-s", 100, "-o", "run.json"]
    done = loadgen("--profile", PROFILES / "capacity.toml", "-u", server.http, *flags)
    run = load_run(tmp_path / "run.json")
    assert (done.code, run.capacity) == (0, {"concurrency": 2}), done.out
    assert [level.concurrency for level in run.levels if level.within_limit] == [2, 2]
    assert 0 < run.levels[-1].goodput <= run.levels[-1].throughput.value


def test_the_gate_and_soak_profiles_run_and_the_command_line_overrides_them(loadgen, triton, tmp_path):
    short = ["-u", triton.http, "--duration", 2.5, "-o", "run.json"]
    loadgen("--profile", PROFILES / "ci-gate.toml", *short, "--repeat", 1)
    run = load_run(tmp_path / "run.json")
    assert [check.threshold for check in run.checks] == ["p90<30ms", "throughput>=45", "errors<=0%"]
    assert run.levels[0].throughput.value == pytest.approx(50, rel=0.05)

    assert loadgen("--profile", PROFILES / "soak.toml", *short).code in (0, 2)
    run = load_run(tmp_path / "run.json")
    assert (run.plan.load.distribution, run.plan.gates.max_error_rate) == ("poisson", 0.001)
    assert run.levels[0].windows[-1].start_s < 4


def test_the_detector_profile_sweeps(loadgen, triton, tmp_path):
    flags = ["-u", triton.grpc, "--shared-memory", "system", "-p", 50, "-s", 1000, "-f", "yolo.csv"]
    done = loadgen("--profile", PROFILES / "yolo-cuda.toml", *flags)
    assert done.code == 0, done.err
    assert list(pandas.read_csv(tmp_path / "yolo.csv")["Concurrency"]) == list(range(40, 101, 10))


def test_several_models_are_loaded_at_once_with_a_row_each(loadgen, triton, tmp_path):
    before = {name: triton.stats(name)["inference_count"] for name in ("yolo", "paced")}
    done = loadgen("--profile", PROFILES / "shared-gpu.toml", "-u", triton.grpc, "--duration", 3, "-o", "run.json")
    assert done.code in (0, 2), done.err
    levels = {level["variant"]: level for level in json.loads((tmp_path / "run.json").read_text())["levels"]}
    assert (levels["yolo"]["concurrency"], levels["paced"]["rate"]) == (8, 40)
    assert levels["paced"]["throughput"]["value"] == pytest.approx(40, rel=0.1)
    for name, level in levels.items():
        assert level["server"]["model"] == name
        assert triton.stats(name)["inference_count"] - before[name] == level["attempts"] + 1
    assert abs(triton.stats("yolo")["last_inference"] - triton.stats("paced")["last_inference"]) < 1500
