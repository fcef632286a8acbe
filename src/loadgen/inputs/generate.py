"""Made-up inputs that real models accept."""

import math
import string

import numpy as np

from loadgen.errors import LoadgenError
from loadgen.inputs.layout import Layout, check_request_size
from loadgen.inputs.tensors import DTYPES, FLOATS, item_bytes, join_elements
from loadgen.inputs.workload import Request
from loadgen.plan import Data

ALPHABET = np.frombuffer((string.ascii_letters + string.digits).encode(), np.uint8)
ORIGIN = "generated data"


def generate(layout: Layout, data: Data, seed: int) -> Request:
    """One request. The items of its batch are all the same."""
    _check_inputs(layout)
    if data.string_length < 0:
        raise LoadgenError(f"--string-length {data.string_length} is negative. Give 0 or more.")
    text = None if data.string_data is None else data.string_data.encode(errors="surrogateescape")
    string_bytes = 4 + (data.string_length if text is None else len(text))
    specs = layout.signature.inputs
    counts = [math.prod(layout.item_shape(spec)) for spec in specs]
    sizes = (
        count * (item_bytes(spec.datatype) or string_bytes) * (data.batch_size if layout.batches(spec) else 1)
        for spec, count in zip(specs, counts, strict=True)
    )
    check_request_size(sum(sizes), ORIGIN)
    random = np.random.default_rng(seed % 2**64)
    tensors = []
    for spec, count in zip(specs, counts, strict=True):
        if spec.datatype == "BYTES":
            item = _strings(random, count, data.string_length) if text is None else join_elements([text]) * count
        elif data.generated == "zero":
            item = bytes(count * DTYPES[spec.datatype].itemsize)
        else:
            item = _numbers(random, count, spec.datatype)
        tensors.append(layout.join(spec, layout.item_shape(spec), (item,) * data.batch_size))
    return Request(tuple(tensors), origin=ORIGIN)


def _check_inputs(layout: Layout) -> None:
    specs, model = layout.signature.inputs, f"model {layout.signature.name!r}"
    if layout.whole and not specs:
        raise LoadgenError(
            f"the metadata of {model} lists no inputs, so none can be generated.\n"
            'Give them with --input-data: {"data": [{"NAME": {"datatype": "FP32", "content": [[1, 2]]}}]}'
        )
    if shape_tensors := [repr(spec.name) for spec in specs if spec.is_shape_tensor]:
        raise LoadgenError(
            f"{model} has shape tensors, whose values cannot be made up: {', '.join(shape_tensors)}.\n"
            "Give the inputs in a file, with --input-data."
        )
    if variable := [spec for spec in specs if -1 in layout.item_shape(spec)]:
        raise LoadgenError(layout.ask_for_shapes(variable))
    for spec in specs:
        if layout.whole and layout.batch_size > 1 and not layout.item_shape(spec):
            raise LoadgenError(f"input {spec.name!r} of {model} has no shape to hold a batch.\nGive one with --shape.")


def _numbers(random: np.random.Generator, count: int, datatype: str) -> bytes:
    dtype = DTYPES[datatype]
    if datatype not in FLOATS:
        # Only 0 and 1 suit a mask, a token type and an index alike.
        return random.integers(0, 2, count, np.uint8).astype(dtype, copy=False).tobytes()
    if dtype.itemsize > 2:
        return random.random(count, dtype).tobytes()
    # Rounding a finer value could reach 1, so draw from fractions that the type holds exactly.
    steps = 2**11 if datatype == "FP16" else 2**8
    fractions = (np.arange(steps) / steps).astype(dtype)
    return np.asarray(fractions[random.integers(0, steps, count, np.uint16)]).tobytes()


def _strings(random: np.random.Generator, count: int, length: int) -> bytes:
    if not count:
        return b""
    rows = ALPHABET[random.integers(0, len(ALPHABET), (count, 4 + length), np.uint8)]
    rows[:, :4] = list(length.to_bytes(4, "little"))
    return bytes(rows.data)
