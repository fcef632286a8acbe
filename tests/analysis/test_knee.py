from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from loadgen.analysis.knee import knees
from loadgen.plan import Load
from tests.analysis.builders import level, run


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
