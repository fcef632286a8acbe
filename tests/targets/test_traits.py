import subprocess
import sys
from importlib import import_module

import pytest

from loadgen.errors import LoadgenError
from loadgen.options import BY_NAME
from loadgen.plan import Connection, Plan, Service
from loadgen.targets import KINDS, target_class, traits_of, worker_module
from loadgen.targets.base import Target


def test_the_traits_need_no_heavy_import():
    code = "import sys, loadgen.targets; print(*{'grpc', 'numpy', 'tritonclient', 'asyncio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("kind", KINDS)
def test_all_that_a_kinds_traits_name_exists(kind):
    traits = KINDS[kind]
    assert set(traits.required_options) <= set(traits.options) <= set(BY_NAME)
    for protocol in traits.protocols or ["http"]:
        plan = Plan("m", connection=Connection(protocol), service=Service(kind))
        assert traits_of(plan) is traits
        assert issubclass(target_class(plan), Target)
        assert import_module(worker_module(plan)).__name__.startswith("loadgen.targets.")


def test_a_plan_of_an_unknown_kind_is_an_error_that_lists_the_known_ones():
    with pytest.raises(LoadgenError, match=r"(?s)'smoke_signals' is unknown.*triton.*openai"):
        traits_of(Plan("m", service=Service("smoke_signals")))
