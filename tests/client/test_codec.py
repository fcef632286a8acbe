import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferResponse

from loadgen.client.codec import ReplyReader, RequestLayout

# Few shapes and values, so that different replies often have the same length, and data often looks like framing.
SHAPES = st.lists(st.sampled_from([(0,), (1,), (2,), (1, 2), (2, 1)]), min_size=1, max_size=2)
VALUES = st.lists(st.sampled_from([0, 1, 2, 0x32, ord("}")]), min_size=4, max_size=4)


def over_grpc(arrays, raw):
    message = ModelInferResponse()
    for name, array in arrays.items():
        output = message.outputs.add(name=name, datatype="UINT8", shape=array.shape)
        if raw:
            message.raw_output_contents.append(array.tobytes())
        else:
            output.contents.uint_contents.extend(array.flat)
    return message.SerializeToString(), None


def over_http(arrays, raw):
    outputs = [
        {"name": name, "datatype": "UINT8", "shape": array.shape}
        | ({"parameters": {"binary_data_size": array.size}} if raw else {"data": array.ravel().tolist()})
        for name, array in arrays.items()
    ]
    text = json.dumps({"outputs": outputs}).encode()
    return text + b"".join(array.tobytes() for array in arrays.values() if raw), b"%d" % len(text)


@given(st.booleans(), st.lists(st.tuples(SHAPES, VALUES, st.booleans()), min_size=2, max_size=12))
def test_a_reply_reads_the_same_whichever_came_before_it(grpc, replies):
    reader, layout = ReplyReader(grpc, None), RequestLayout((), {}, 0)
    for shapes, values, raw in replies:
        for row in (values, values[::-1]):
            arrays = {name: np.resize(np.uint8(row), shape) for name, shape in zip("ab", shapes, strict=False)}
            read = reader.read((over_grpc if grpc else over_http)(arrays, raw), layout, None, copy=True)
            assert {name: each.tolist() for name, each in read.items()} == {n: a.tolist() for n, a in arrays.items()}
