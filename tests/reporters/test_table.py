import pytest

from loadgen.reporters import table
from loadgen.result import Estimate
from tests.reporters.runs import COMPARISON, HOSTILE, drawn, everything, failed, level, run, sweep, times


def rows(renderable, width=80):
    return [" ".join(line.split()) for line in drawn(renderable, width).splitlines()]


def test_a_sweep_has_one_line_for_each_level_at_80_columns():
    lines = rows(table.render(sweep()))
    assert lines[0].startswith("yolo v1 triton 2.51.0 at localhost:8001 · gRPC, system shared memory")
    assert "conc. throughput mean p50 p99 queue compute batch status" in lines
    assert "40 6,400 ±1.2% 6.25 6.12 11.2 0.65 5.25 21.0 stable" in lines
    assert "40 20 (75%), 24 (25%)" in lines


def test_a_wider_terminal_gets_more_columns():
    header = "conc. throughput mean p50 p90 p95 p99 queue compute network batch client CPU status"
    assert header in rows(table.render(sweep()), 120)


@pytest.mark.parametrize("width", [60, 80, 100, 120])
def test_no_figure_is_cut_to_fit(width):
    text = drawn(table.render(everything("a-model-with-a-long-name/" * 3)), width)
    assert "…" not in text
    assert max(map(len, text.splitlines())) <= width


def test_the_chosen_percentile_stays_where_room_is_short():
    one = level(latency_us=level().latency_us | times(p75=11200))
    assert "conc. throughput p75 status" in rows(table.render(run(one, measurement={"percentile": 75})), 34)


@pytest.mark.parametrize(("us", "unit", "shown"), [(103.4, "us", "103"), (11740, "ms", "11.7"), (2.5e6, "s", "2.50")])
def test_times_are_in_a_unit_that_suits_them(us, unit, shown):
    one = level(latency_us=times(mean=us), server=None, throughput=Estimate(0.4))
    lines = rows(table.render(run(one)))
    assert lines[3].startswith(f"infer/s {unit}")
    assert lines[5].startswith(f"1 0.40 {shown} ")


def test_a_failed_level_shows_its_cause_and_no_figures():
    lines = rows(table.render(run(failed())))
    assert "8 100% failed" in lines
    assert "8 8 connection reset by peer" in lines
    assert "- concurrency 8: failed: the connection was lost" in lines


def test_sections_appear_only_where_they_apply():
    titles = {"Batch sizes", "Steps", "Responses", "Response cache", "Pacing", "Endpoints", "GPUs", "Errors", "Checks"}
    assert titles <= set(rows(table.render(everything())))
    assert not titles & set(rows(table.render(run(level()))))


def test_a_comparison_keeps_its_intervals_at_80_columns():
    lines = rows(table.comparison(run(comparison=COMPARISON)))
    assert "conc. 1 throughput 100/s 80.0/s -20.0% -22.0% to -18.0% regressed" in lines
    assert "p50 at concurrency 1: about 3 more repeats a side would decide" in lines


def test_a_servers_words_are_neither_markup_nor_escapes():
    text = drawn(table.render(everything(HOSTILE + "[/]")), 400)
    assert text.replace("\n", "").isprintable()
    assert text.count("[bold]") == text.count("=1+1") > 15
