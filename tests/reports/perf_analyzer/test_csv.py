"""The expected headers are those that perf_analyzer 2.60 writes."""

import csv

import pytest

from loadgen.plan import Load, Plan
from loadgen.reports.perf_analyzer.csv import perf_csv, step_csvs
from loadgen.result import Cache, ClientFigures, Estimate, Gpu, Model
from tests.reports.runs import cached, ensemble, failed, level, run, server, times

SERVER = "Network+Server Send/Recv,Server Queue,Server Compute Input,Server Compute Infer,Server Compute Output"
PERCENTILES = "p50 latency,p90 latency,p95 latency,p99 latency"


def rows(measured, verbose=False):
    return list(csv.DictReader(perf_csv(measured, verbose).splitlines()))


def test_a_level_is_written_as_perf_analyzer_writes_it():
    assert perf_csv(run(level()), False) == (
        f"Concurrency,Inferences/Second,Client Send,{SERVER},Client Recv,{PERCENTILES},Status\n"
        "1,84.4282,105,365,50,38,11067,111,0,11130,11273,11318,11497,stable\n"
    )


def test_rows_ascend_by_load_and_leave_out_levels_over_the_limit_or_without_a_success():
    levels = level(concurrency=10), level(concurrency=16, within_limit=False), failed(), level(concurrency=2)
    assert [row["Concurrency"] for row in rows(run(*levels, load={"latency_limit_ms": 18}))] == ["2", "10"]
    assert len(rows(run(*levels))) == 3


@pytest.mark.parametrize(("mode", "label"), [("rate", "33.3333"), ("intervals", "33"), ("schedule", "1")])
def test_open_loops_are_labelled_by_rate(mode, label):
    assert rows(run(level(concurrency=None, rate=100 / 3), load={"mode": mode}))[0]["Request Rate"] == label


def test_verbose_columns_with_a_percentile_and_gpus():
    gpus = {"GPU-a": Gpu(0.5, 250.5, 2**31, 2**36), "GPU-b": Gpu(0.25, None, 1, 2)}
    one = level(latency_us=level().latency_us | times(p75=11200), gpus=gpus)
    header, row = perf_csv(run(one, measurement={"percentile": 75, "metrics_url": "x"}), True).splitlines()
    assert header.endswith(
        "p50 latency,p75 latency,p90 latency,p95 latency,p99 latency,request/response,response wait,"
        "Avg GPU Utilization,Avg GPU Power Usage,Max GPU Memory Usage,Total GPU Memory,Status"
    )
    assert row.endswith(
        "105,11634,GPU-a:0.5;GPU-b:0.25;,GPU-a:250.5;,GPU-a:2147483648;GPU-b:1;,GPU-a:68719476736;GPU-b:2;,stable"
    )


@pytest.mark.parametrize("statistics", [False, True])
def test_unknown_server_figures_leave_no_empty_cell(statistics):
    text = perf_csv(run(level(server=None, client=ClientFigures()), model={"statistics": statistics}), True)
    assert text.splitlines() == [
        f"Concurrency,Inferences/Second,Client Send,Client Recv,{PERCENTILES},"
        "Avg latency,request/response,response wait,Status",
        "1,84.4282,0,0,11130,11273,11318,11497,11739,0,11739,stable",
    ]


def test_a_level_that_alone_lacks_server_figures_gets_no_zeros():
    assert [row["Server Queue"] for row in rows(run(level(), level(concurrency=2, server=None)))] == ["50", ""]


def test_a_cache_that_always_hits_fills_every_cell():
    hits = cached(cache=Cache(9, 0, 4.0, None), compute_input_us=None, compute_infer_us=None, compute_output_us=None)
    header, row = perf_csv(run(level(server=hits), model={"response_cache": True}), False).splitlines()
    assert f"{SERVER},Server Cache Hit,Server Cache Miss,Client Recv" in header
    assert row.startswith("1,84.4282,105,365,1,0,0,0,4,0,0,")


def test_a_decoupled_model_has_response_throughput_and_no_network_remainder():
    text = perf_csv(run(level(responses_per_s=66.42431, client=ClientFigures()), model={"decoupled": True}), False)
    assert text.startswith(f"Concurrency,Inferences/Second,Response Throughput,Client Send,{SERVER}")
    assert "\n1,84.4282,66.4243,0,,50," in text


def test_variants_and_repeats_are_told_apart_after_the_status():
    text = perf_csv(run(level(variant="=a"), level(variant="b", repeat=1)), False)
    assert [line.split(",")[-3:] for line in text.splitlines()] == [
        ["Status", "Variant", "Repeat"],
        ["stable", "'=a", "0"],
        ["stable", "b", "1"],
    ]


def test_each_step_has_a_file_with_its_share_of_the_throughput():
    header = f"Concurrency,Inferences/Second,Client Send,{SERVER},Client Recv\n"
    assert step_csvs(run(level(server=ensemble()))) == {
        "cold_v1": header + "1,84.4282,0,4,68,35,5514,127,0\n",
        "paced_v1": header + "1,168.856,0,4,46,29,10569,104,0\n",
    }


def test_a_steps_name_cannot_leave_the_folder_or_meet_anothers():
    steps = server(model="../a"), server(model=".._a", steps=(server(model="inner"),))
    assert list(step_csvs(run(level(server=server(steps=steps))))) == ["..%2Fa_v1", ".._a_v1", "inner_v1"]


def test_a_model_whose_cache_saw_no_lookup_keeps_the_cache_columns():
    (row,) = rows(run(level(server=ensemble()), model={"response_cache": True}))
    assert (row["Server Cache Hit"], row["Server Cache Miss"]) == ("0", "0")


def mixed():
    other = Plan("yolo", load=Load("rate", 2.5)), Model(name="yolo", version="1")
    return run(level(variant="paced"), level(variant="yolo", concurrency=None, rate=2.5), others=(other,))


def test_a_rate_never_stands_in_the_concurrency_column():
    assert [(row["Concurrency"], row["Request Rate"]) for row in rows(mixed())] == [("1", ""), ("", "2.5")]


def test_the_exact_file_ascends_by_throughput_and_lacks_the_levels_that_perf_analyzer_drops():
    levels = [level(concurrency=load, throughput=Estimate(rate)) for load, rate in ((1, 80.0), (2, 95.0), (3, 90.0))]
    levels += [level(concurrency=4, status="unstable"), level(concurrency=5, status="interrupted")]
    header, *lines = perf_csv(run(*levels, measurement={"rule": "time_windows"}), False, exact=True).splitlines()
    assert header == f"Concurrency,Inferences/Second,Client Send,{SERVER},Client Recv,{PERCENTILES}"
    assert [line.split(",")[0] for line in lines] == ["1", "3", "2"]
