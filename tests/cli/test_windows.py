"""When a level ends, and which levels are held."""

import re
import signal
import time

import psutil
import pytest

from loadgen.reports.result_file import load_run
from tests.load.running import arguments, measure, rows, served
from tests.support import Model, echo

QUICKLY = "-p 60 -s 1000"


def test_three_windows_of_a_fifth_more_than_p_are_pooled_and_a_percentile_replaces_the_mean(triton, loadgen):
    run, outcome = measure(loadgen, triton, "-m paced -p 300 -s 1000 --percentile 75 -v -f a.csv --verbose-csv")
    (level,), (row,) = run.levels, rows(loadgen.folder / "a.csv")
    assert [window.pooled for window in level.windows] == [True] * 3
    assert level.duration_s == pytest.approx(3 * 0.36, rel=0.1)
    assert level.requests == sum(window.requests for window in level.windows)
    assert len(re.findall(r"Pass \[\d\] throughput: [\d.]+ infer/sec. p75 latency: \d+ usec", outcome.out)) == 3
    assert "Avg latency" not in outcome.out + "".join(row)
    assert 10_000 < int(row["p50 latency"]) <= int(row["p75 latency"]) <= int(row["p90 latency"])
    assert f"infer/sec, latency {row['p75 latency']} usec" in outcome.out


def test_a_count_window_ends_at_the_first_whole_second_with_enough_requests(triton, loadgen):
    flags = "-m right --measurement-mode count_windows --measurement-request-count 55 -r 1"
    run, outcome = measure(loadgen, triton, flags, code=2)
    (window,) = run.levels[0].windows
    assert window.requests >= 55
    assert window.duration_s == pytest.approx(2, abs=0.2)  # At under 50 a second.
    assert "Failed to obtain stable measurement" in outcome.err


@pytest.mark.parametrize(("transport", "workers"), [("grpc", 1), ("http", 2)])
def test_a_count_is_exact_at_the_server_and_its_time_is_not_rounded(triton, loadgen, transport, workers):
    before, flags = served(triton, "paced"), f"-m paced --concurrency-range 3 --workers {workers}"
    run, _ = measure(loadgen, triton, f"{flags} --request-count 31 --warmup-request-count 7", transport)
    (level,) = run.levels
    assert served(triton, "paced") - before == 38
    assert (level.status, level.requests, level.server.requests, level.server.doubt) == ("counted", 31, 31, None)
    assert 0.31 < level.duration_s < 0.31 + 31 * level.server.request_us / 1e6 / 3
    assert level.throughput.value == pytest.approx(31 / level.duration_s)


def test_a_warm_up_takes_the_cold_start(own_triton, loadgen):
    server = own_triton({"chilly": echo(sleep_ms=1, first_ms=500)})
    run, _ = measure(loadgen, server, "-m chilly --warmup-request-count 1 --request-count 10")
    assert run.levels[0].latency_us["max"].value < 500_000
    assert run.levels[0].server.compute_infer_us < 50_000


def test_a_window_stretches_for_a_model_slower_than_it(triton, loadgen):
    run, _ = measure(loadgen, triton, "-m parallel --concurrency-range 4 -p 20 -s 1000")
    (level,) = run.levels
    assert all(window.requests >= 4 for window in level.windows)
    assert level.throughput.value * level.latency_us["mean"].value / 1e6 == pytest.approx(4, rel=0.03)


def test_an_unstable_level_is_marked_and_the_sweep_goes_on(own_triton, loadgen):
    slowing = loadgen.folder / "slowing.py"
    slowing.write_text(
        "import time\nimport triton_python_backend_utils as pb\n"
        "class TritonPythonModel:\n"
        "    delays = iter([0.005] * 12 + [0.1, 0.1, 0.4])\n"
        "    def execute(self, requests):\n"
        "        time.sleep(next(self.delays, 0.02))\n"
        "        return [pb.InferenceResponse([pb.Tensor('OUT', requests[0].inputs()[0].as_numpy())])]\n"
    )
    server = own_triton({"slowing": Model(slowing)})
    run, outcome = measure(loadgen, server, "-m slowing --concurrency-range 1:2 -p 150 -s 100 -r 3 -f a.csv")
    assert [row["Status"] for row in rows(loadgen.folder / "a.csv")] == ["unstable", "stable"]
    assert "-s allows 100%" in run.levels[0].reason
    assert "Failed to obtain stable measurement" in outcome.out


def test_exit_2_still_has_every_level_written(triton, loadgen):
    measure(loadgen, triton, "-m paced --concurrency-range 1:2 -p 50 -s 0 -r 3 -f a.csv", code=2)
    assert [row["Status"] for row in rows(loadgen.folder / "a.csv")] == ["unstable"] * 2


def test_workers_stay_up_and_files_are_rewritten_from_level_to_level(triton, loadgen):
    flags = f"-m paced --concurrency-range 1:50 --workers 2 {QUICKLY} -f a.csv -o a.json"
    process, workers = loadgen.start(*arguments(triton, flags)), {}
    while len(workers) < 3:
        assert process.poll() is None
        if (loadgen.folder / "a.csv").exists():
            written = len(rows(loadgen.folder / "a.csv"))
            assert len(load_run(loadgen.folder / "a.json").levels) >= written > 0
            workers[written] = frozenset(child.pid for child in psutil.Process(process.pid).children())
        time.sleep(0.03)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert [len(each) for each in set(workers.values())] == [2]


def test_an_open_range_ends_at_the_limit_and_that_level_is_left_out(triton, loadgen):
    run, outcome = measure(loadgen, triton, f"-m right --concurrency-range 1:0:2 -l 99 {QUICKLY} -f a.csv")
    assert [(level.concurrency, level.within_limit) for level in run.levels] == [(1, True), (3, True), (5, False)]
    assert [row["Concurrency"] for row in rows(loadgen.folder / "a.csv")] == ["1", "3"]
    assert re.findall(r"^Concurrency: (\d+)", outcome.out, re.MULTILINE) == ["1", "3"]


def test_a_binary_search_names_its_answer(triton, loadgen):
    run, outcome = measure(loadgen, triton, f"-m right --concurrency-range 1:9:2 --binary-search -l 99 {QUICKLY}")
    assert [level.concurrency for level in run.levels] == [1, 9, 5, 3]  # Each adds 20 ms.
    assert run.capacity == {"concurrency": 3}
    assert "Capacity: concurrency 3" in outcome.out
