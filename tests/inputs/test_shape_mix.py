from loadgen.inputs.shape_mix import shape_mix
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.workload import Request, Tensor
from loadgen.result import ShapeMix


def mix(*shapes, ragged=False):
    specs = TensorSpec("ids", "INT64", (-1,), allow_ragged_batch=ragged), TensorSpec("flag", "BOOL", (1,))
    requests = [Request((Tensor("ids", "INT64", shape), Tensor("flag", "BOOL", (1, 1)))) for shape in shapes]
    return shape_mix(requests, Signature("m", specs, (), 8))


def test_requests_of_one_shape_are_no_mix():
    assert mix((1, 5), (1, 5)) is None


def test_the_range_covers_every_request_and_only_the_inputs_that_differ():
    assert mix((1, 9), (1, 48), (1, 5), (1, 48)) == ShapeMix({"ids": "INT64[1,5..48]"}, ("ids",), 3, 1)
    assert mix((2, 3), (7,)).ranges == {"ids": "INT64[7]..INT64[2,3]"}


def test_requests_that_are_sorted_by_shape_come_in_long_runs():
    assert mix(*[(1, 5)] * 30, *[(1, 9)] * 10).run_length == 20


def test_neither_a_ragged_input_nor_the_number_of_rows_splits_a_batch():
    assert mix((1, 5), (1, 9), ragged=True) == ShapeMix({"ids": "INT64[1,5..9]"}, (), 1, None)
    assert mix((1, 5), (4, 5)) == ShapeMix({"ids": "INT64[1..4,5]"}, (), 1, None)
