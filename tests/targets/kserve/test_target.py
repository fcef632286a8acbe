"""What is refused, or gets a warning, before any request is sent."""

import pytest

from loadgen.errors import LoadgenError
from loadgen.inputs.build import build_workload
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.plan import Data, Plan, Transport
from loadgen.targets.kserve.target import check_fit


def warnings_for(datatype="FP32", data=None, **transport):
    signature = Signature("m", (TensorSpec("IN", datatype, (4,)),), (TensorSpec("OUT", datatype, (4,)),))
    plan, warnings = Plan("m", transport=Transport(**transport), data=data or Data()), []
    check_fit(plan, signature, build_workload(signature, plan.data, 0), warnings.append)
    return warnings


@pytest.mark.parametrize("datatype", ["FP16", "BF16"])
@pytest.mark.parametrize("side", ["input", "output"])
def test_each_half_float_is_refused_on_each_side(datatype, side):
    with pytest.raises(LoadgenError, match=rf"(?s){side} '\w+' is {datatype}.*--{side}-tensor-format binary"):
        warnings_for(datatype, **{f"{side}_format": "json"})


@pytest.mark.parametrize("parameters", [{"headers": "x"}, {"priority": "high"}, {"timeout": -1}])
def test_parameters_that_tritonclient_cannot_send_are_refused(parameters):
    assert warnings_for(data=Data(parameters=parameters)) == []
    with pytest.raises(LoadgenError, match=f"reserves the request parameter '{next(iter(parameters))}'"):
        warnings_for(data=Data(parameters=parameters), client="tritonclient")


def test_flags_that_work_against_the_model_or_the_data_get_a_warning(tmp_path):
    assert warnings_for(shared_memory="system", output_bytes=16) == []
    assert "--output-shared-memory-size has no effect" in warnings_for(shared_memory="system", output_bytes=8)[0]
    (path := tmp_path / "d.json").write_text('{"data": [{"IN": [1,2,3,4]}], "validation_data": [{"OUT": [1,2,3,4]}]}')
    assert "rewrites the end of input 'IN'" in warnings_for(data=Data(files=(str(path),), vary=True))[0]
