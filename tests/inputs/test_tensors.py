import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient import utils

from loadgen.inputs.tensors import DTYPES, from_array, item_bytes, to_array
from loadgen.inputs.workload import Tensor


@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BF16", "BYTES"}))
def test_numbers_have_the_dtype_and_bytes_of_tritonclient(datatype):
    array = np.arange(6).reshape(3, 2).T.astype(utils.triton_to_np_dtype(datatype))
    tensor = from_array("X", datatype, array)
    assert (tensor.shape, tensor.data, item_bytes(datatype)) == ((2, 3), array.tobytes(), array.itemsize)
    assert to_array(tensor).dtype == array.dtype
    assert np.array_equal(to_array(tensor), array)


def test_bf16_is_the_upper_half_of_fp32():
    values = np.array([1.0, -0.5, 384.0], "<f4")
    assert from_array("X", "BF16", values).data == values.view("<u2")[1::2].tobytes()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.binary(), min_size=1))
def test_elements_are_serialized_as_tritonclient_does(elements):
    array = np.array(elements, object)
    tensor = from_array("X", "BYTES", array)
    assert tensor.data == utils.serialize_byte_tensor(array).item()
    assert to_array(tensor).tolist() == elements


@pytest.mark.parametrize(
    ("datatype", "shape", "data"),
    [
        ("FP32", (2,), b""),
        ("FP32", (1,), bytes(5)),
        ("FP32", (-1, -1), bytes(4)),
        ("BYTES", (2,), b"\1\0\0\0a"),
        ("BYTES", (1,), b"\2\0\0\0a"),
        ("BYTES", (1,), b"\0\0"),
        ("FP8", (1,), b"\0"),
    ],
)
def test_data_that_does_not_fill_its_shape_is_refused(datatype, shape, data):
    with pytest.raises(ValueError, match=datatype):
        to_array(Tensor("X", datatype, shape, (data,)))
