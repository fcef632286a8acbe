from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.analysis.batching import BatchCost, batch_cost
from loadgen.result import ServerFigures
from tests.analysis.builders import level, run


def ran(times_ms, batches=20, **fields):
    """A server's figures, for so many batches of each size."""
    sizes, times_us = dict.fromkeys(times_ms, batches), {rows: 1000 * ms for rows, ms in times_ms.items()}
    return ServerFigures("m", "1", 1, 1, 1, *[None] * 6, batch_sizes=sizes, batch_compute_us=times_us, **fields)


@given(st.floats(0, 500), st.floats(0.001, 500), st.sets(st.integers(2, 256), min_size=1))
def test_a_line_is_recovered_from_levels_that_each_had_one_size(fixed_ms, per_row_ms, sizes):
    cost = batch_cost(run(*(level(server=ran({rows: fixed_ms + rows * per_row_ms})) for rows in {1, *sizes})))
    assert (cost.fixed_us, cost.per_row_us) == pytest.approx((1000 * fixed_ms, 1000 * per_row_ms), abs=0.01)
    assert (cost.least_rows, cost.most_rows) == (1, max(sizes))


def test_neither_time_is_negative():
    proportional, falling = batch_cost([ran({1: 73, 2: 148, 3: 220})]), batch_cost([ran({1: 41, 8: 40})])
    assert (proportional.fixed_us, proportional.per_row_us) == (0, pytest.approx(73_400, rel=0.01))
    assert (falling.fixed_us, falling.per_row_us) == (pytest.approx(40_500, rel=0.01), 0)


def test_the_gain_is_in_rows_a_second():
    assert BatchCost(30_000, 10_000, 1, 3).gain(1, 3) == pytest.approx((3 / 60) / (1 / 40))


def test_one_stalled_batch_does_not_tilt_the_line():
    assert batch_cost([ran({1: 11, 2: 12}), ran({9: 900}, batches=1)]).per_row_us == pytest.approx(1000)


@pytest.mark.parametrize(
    "server",
    [
        None,
        ran({4: 10}),
        ran({31: 40, 32: 45}),
        ran({1: 10, 2: 100, 3: 10, 4: 100}),
        ran({1: 10, 2: 12}, doubt="it counted more"),
        ran({1: 10, 2: 12}, steps=(ran({}),)),
    ],
)
def test_no_line_comes_from_figures_that_cannot_carry_one(server):
    assert batch_cost([level(server=server)]) is None


def test_two_targets_share_no_line():
    one = level(server=ran({1: 10, 2: 12}), variant="a")
    assert batch_cost(run(one)) is not None
    assert batch_cost(run(one, replace(one, variant="b"))) is None
