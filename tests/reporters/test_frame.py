import csv

from loadgen.reporters.files import Outputs
from loadgen.reporters.frame import frame_csv, to_frame
from loadgen.result import Estimate
from tests.reporters.runs import HOSTILE, everything, failed, level, run, sweep


def test_the_frame_holds_numbers_and_leaves_the_unknown_missing():
    frame = to_frame(run(level(), level(repeat=1, throughput=Estimate(90.0, 89.0, 91.0)), failed()))
    assert list(frame["repeat"]) == [0, 1, 0]
    assert frame.loc[1, ["throughput_per_s", "throughput_low_per_s", "server_queue_us"]].tolist() == [90, 89, 50.7]
    assert frame["latency_p99_us"].isna().tolist() == [False, False, True]
    assert frame["errors"].sum() == 8


def test_every_run_with_the_same_percentiles_has_the_same_columns():
    assert to_frame(run()).dtypes.equals(to_frame(everything()).dtypes)


def test_cells_are_plain_numbers():
    rare = level(throughput=Estimate(1234567.5), errors={"timeout": 1}, attempts=100_000)
    row, empty = csv.DictReader(frame_csv(run(rare, failed())).splitlines())
    assert (row["concurrency"], row["throughput_per_s"], row["error_share"]) == ("1", "1234567.5", "0.00001")
    assert empty["latency_mean_us"] == empty["server_queue_us"] == ""


def test_no_name_becomes_a_formula():
    cells = [cell for row in csv.reader(frame_csv(everything(HOSTILE)).splitlines()) for cell in row]
    assert sum(cell.startswith("'=1+1") for cell in cells) == 8
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_the_extension_chooses_the_report(tmp_path):
    starts = {"a.CSV": "model,version,", "a.Md": "## Measured", "a.xml": "<?xml", "a.json": "{"}
    Outputs(None, False, [tmp_path / name for name in starts]).write(sweep())
    assert {name: (tmp_path / name).read_text()[: len(start)] for name, start in starts.items()} == starts
