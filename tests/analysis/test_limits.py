import pytest
from loadgen.analysis.limits import decides

from loadgen.analysis.parsing import parse_threshold
from loadgen.plan import Gates, Load, Plan
from loadgen.result import Estimate
from tests.analysis.builders import level

FEW = level(latency_us=Estimate(10_000), requests=300)


def requiring(text, **load):
    return Plan("m", load=Load(**load), gates=Gates(requirements=(parse_threshold(text),)))


@pytest.mark.parametrize("repeats", [1, 2, 4])
def test_every_repeat_goes_on_until_it_has_the_samples_of_a_requirement(repeats):
    plan = requiring("p99<30ms", repeats=repeats)
    assert (decides(plan, FEW), decides(plan, level())) == (False, True)


def test_repeats_share_the_requests_that_an_error_rate_needs():
    plan = requiring("errors<0.1%", repeats=4)  # 3,688 in all.
    assert [decides(plan, level(requests=requests)) for requests in (921, 922)] == [False, True]


def test_a_level_goes_on_until_it_has_the_samples_of_a_metric():
    plan = Plan("m", gates=Gates(metrics=("p99",)))
    assert (decides(plan, FEW), decides(plan, level()), decides(Plan("m"), level(requests=5))) == (False, True, True)


def test_a_search_spends_time_on_a_requirement_only_at_loads_that_meet_the_slo():
    plans = (requiring("errors<0.1%", slo=(parse_threshold(slo),)) for slo in ("p50<30ms", "p50<5ms"))
    assert [decides(plan, level()) for plan in plans] == [False, True]
