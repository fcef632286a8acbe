import re

import pytest
from tritonclient import utils

from loadgen.errors import LoadgenError
from loadgen.inputs.build import build_workload
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.tensors import DTYPES, FLOATS, to_array
from loadgen.plan import Data


def model(datatype="FP32", shape=(4,), most=8, **fields):
    return Signature("m", (TensorSpec("X", datatype, shape),), (), most, **fields)


def tensor(signature, seed=0, **data):
    return build_workload(signature, Data(**data), seed).requests[0].inputs[0]


@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BYTES"}))
def test_numbers_are_in_the_range_that_models_accept(datatype):
    values = to_array(tensor(model(datatype, (100_000,)))).astype(float)
    assert values.min() >= 0
    assert values.max() < 1 if datatype in FLOATS else values.max() == 1
    assert values.mean() == pytest.approx(0.5, abs=0.01)
    assert set(tensor(model(datatype), generated="zero").data) == {0}


@pytest.mark.parametrize("datatype", DTYPES)
def test_the_seed_decides_the_data(datatype):
    signature = model(datatype, (64,))
    assert tensor(signature, 1) == tensor(signature, 1) != tensor(signature, -1)


def test_strings_are_printable_or_as_given():
    strings = utils.deserialize_bytes_tensor(tensor(model("BYTES"), string_length=300, generated="zero").data)
    assert len(set(strings)) == 4
    assert all(len(each) == 300 and each.isalnum() for each in strings)
    assert tensor(model("BYTES", (2,)), string_data="é").data == b"\2\0\0\0\xc3\xa9" * 2
    assert tensor(model("BYTES", (2,)), string_length=0).data == bytes(8)


@pytest.mark.parametrize(
    ("most", "declared", "batch_size", "given", "sent"),
    [
        (8, (4,), 1, None, (1, 4)),
        (8, (3, -1), 8, (3, 5), (8, 3, 5)),
        (8, (-1,), 2, (0,), (2, 0)),
        (0, (-1, 4), 1, (2, 4), (2, 4)),
        (None, (-1, 4), 3, None, (3, 4)),
        (None, (-1, 4), 1, (6, 4), (6, 4)),
        (None, (-1, -1), 6, (6, 2), (6, 2)),
        (None, (-1,), 1, (2, 4), (2, 4)),
        (None, (2, 4), 1, None, (2, 4)),
    ],
)
def test_batch_size_and_shape_flag_give_the_shape(most, declared, batch_size, given, sent):
    made = tensor(model("FP32", declared, most), batch_size=batch_size, shapes={"X": given} if given else {})
    assert to_array(made).shape == sent
    assert len({id(chunk) for chunk in made.chunks}) == 1


@pytest.mark.parametrize(
    ("signature", "data", "words"),
    [
        (model(), Data(batch_size=9), "max_batch_size is 8"),
        (model(), Data(batch_size=0), "no batch size"),
        (model(most=0), Data(batch_size=2), "does not batch"),
        (model(sequences=True), Data(batch_size=2), "takes sequences"),
        (model(most=None), Data(batch_size=2), "leading -1"),
        (model(shape=(-1, 4), most=None), Data(batch_size=2, shapes={"X": (3, 4)}), "Make the two agree"),
        (model(shape=(3, -1)), Data(shapes={"X": (1, 3, 5)}), "without the batch dimension: --shape X:3,N"),
        (model(shape=(10**5, 10**5)), Data(), "40,000,000,000 bytes, over the limit"),
        (model(shape=(10**8,)), Data(batch_size=8), "over the limit"),
        (model("BYTES"), Data(string_length=10**12), "over the limit"),
        (model("FP8"), Data(), "datatype 'FP8'"),
        (Signature("m", (), (), None), Data(), "lists no inputs"),
        (Signature("m", (TensorSpec("S", "INT32", (2,), is_shape_tensor=True),), ()), Data(), "shape tensors"),
    ],
)
def test_what_cannot_be_sent_is_refused(signature, data, words):
    with pytest.raises(LoadgenError, match=re.escape(words)):
        build_workload(signature, data, 0)


def test_every_variable_input_is_named_with_flags_to_paste():
    specs = TensorSpec("images", "FP32", (3, -1, -1)), TensorSpec("k", "INT32", (1,)), TensorSpec("a b", "BOOL", (-1,))
    with pytest.raises(LoadgenError, match=r"batch dimension: --shape images:3,H,W --shape 'a b:N'$"):
        build_workload(Signature("m", specs, (), 8), Data(), 0)


def test_a_shape_flag_that_cannot_take_effect_is_a_warning():
    workload = build_workload(model(), Data(shapes={"X": (5,), "Y": (1,)}), 0)
    assert workload.requests[0].inputs[0].shape == (1, 4)
    assert [each.split(" is ignored")[0] for each in workload.warnings] == ["--shape X:5", "--shape Y:1"]
    assert build_workload(model(), Data(shapes={"X": (4,)}), 0).warnings == ()
