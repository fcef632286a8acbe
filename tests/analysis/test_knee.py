from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.analysis.knee import knees
from loadgen.plan import Load
from tests.analysis.builders import around, level, run
from tests.simulation.harness import simulate
from tests.simulation.servers import Server, fixed, lognormal


def sweep(instances, loads=(1, 2, 3, 4, 6, 8, 12)):
    """Of a server whose instances each answer 100 requests a second."""
    return [level(100 * min(load, instances), concurrency=load) for load in loads]


@given(st.sampled_from([1, 2, 3, 4, 6, 8]), st.randoms())
def test_the_knee_is_the_number_of_instances_in_any_order_of_measuring(instances, random):
    levels = sweep(instances) * 2
    random.shuffle(levels)
    assert knees(run(*levels))[None].load == instances


def test_a_sweep_that_still_grows_has_no_load_to_mark():
    knee = knees(run(*sweep(100)))[None]
    assert (knee.outcome, knee.load) == ("not passed", None)


def test_a_search_has_no_knee():
    assert knees(run(*sweep(2), load=replace(Load(), binary_search=True))) == {}


def knee_of(*throughputs):
    knee = knees(run(*(level(each, concurrency=2**n) for n, each in enumerate(throughputs))))[None]
    return knee.outcome, knee.sweep[knee.at].load


def test_a_small_rise_counts_only_where_the_intervals_are_apart():
    assert knee_of(50, around(100, 0.06), 101, around(108, 0.06)) == ("found", 2)
    assert knee_of(50, 100, 101, 108) == ("not passed", 4)


def test_a_large_rise_within_wide_intervals_is_neither_growth_nor_a_knee():
    assert knee_of(40, around(72, 0.11), around(86, 0.11)) == ("too noisy", 2)


def test_a_noisy_level_does_not_hide_a_knee_after_it():
    assert knee_of(around(90, 0.4), 100, 100, 100) == ("found", 2)


def test_repeats_that_disagree_widen_the_interval():
    levels = [
        level(each, concurrency=n) for n, pair in ((1, (50, 50)), (2, (70, 130)), (4, (90, 130))) for each in pair
    ]
    assert knees(run(*levels))[None].outcome == "too noisy"


@pytest.mark.parametrize("load", ["--concurrency-range 40:100:10", "--request-rate-range 1000:4000:1000"])
@pytest.mark.parametrize("seed", range(3))
def test_levels_of_a_few_requests_show_no_knee_in_a_server_that_has_none(load, seed):
    measured = simulate(Server(lognormal(0.1, 0.5), seed=seed), f"{load} --request-count 100").run
    assert knees(measured)[None].load is None


def test_our_own_cap_is_not_the_servers_knee():
    measured = simulate(Server(fixed(1)), "--request-rate-range 10,20,40,80 --max-in-flight 20 --duration 8").run
    assert measured.conclusions[0].startswith("The server's knee is not known")
