"""Checks a step of a data file against the model, and settles the shape of each of its tensors."""

import math
import reprlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from loadgen.errors import LoadgenError
from loadgen.inputs import limits
from loadgen.inputs.files import Written
from loadgen.inputs.layout import Layout, Shape, fits
from loadgen.inputs.signature import TensorSpec
from loadgen.inputs.tensors import show_shape
from loadgen.inputs.values import Value, read_datatype, read_value

NOT_INPUTS = ("timestamp", "model")


class Item(NamedTuple):
    spec: TensorSpec
    shape: Shape  # Flat, for an expected output.
    data: bytes


@dataclass(frozen=True, slots=True)
class Step:
    source: str
    number: int
    inputs: dict[str, Item]
    expected: dict[str, Item]
    at_ms: float | None


def check_step(written: Written, layout: Layout) -> Step:
    signature = layout.signature
    specs = layout.inputs
    if layout.whole and not specs:  # The metadata lists none, so the file decides.
        specs = {name: TensorSpec(name, "", ()) for name in written.inputs if name not in NOT_INPUTS}
    unknown = [name for name in written.inputs if name not in specs and name not in NOT_INPUTS]
    missing = [name for name, spec in specs.items() if name not in written.inputs and not spec.optional]
    if unknown or missing:
        problem = f"input {reprlib.repr(unknown[0])} is unknown" if unknown else f"input {missing[0]!r} is missing"
        takes = ", ".join(repr(name) + " (optional)" * spec.optional for name, spec in specs.items())
        raise LoadgenError(f"{written.origin}: {problem}.\nModel {signature.name!r} takes {takes or 'no inputs'}.")
    inputs, expected = {}, {}
    side = name = ""
    try:
        side = "input"
        for name, spec in specs.items():
            if name in written.inputs:
                inputs[name] = _input(written.inputs[name], spec, layout)
        side = "output"
        for name, given in written.expected.items():
            expected[name] = _output(given, name, layout)
    except ValueError as error:
        raise LoadgenError(f"{written.origin}, {side} {name!r}: {error}.") from None
    return Step(written.source, written.number, inputs, expected, None if "timestamp" in specs else _time(written))


def _count(shape: Shape) -> int | None:
    return None if -1 in shape else math.prod(shape)


def _input(given: Any, spec: TensorSpec, layout: Layout) -> Item:
    if (datatype := read_datatype(given, spec.datatype)) != spec.datatype:
        spec = replace(spec, datatype=datatype)
    patterns = [layout.item_shape(spec)]
    if layout.whole and spec.name not in layout.given:  # A flat list may hold several rows.
        patterns = [patterns[0], spec.shape] if spec.shape else [(-1,)]
    value = read_value(given, datatype, None if patterns[-1] == (-1,) else _count(patterns[0]))
    shape = _flat_shape(value, patterns, spec, layout) if value.shape is None else _own_shape(value.shape, spec, layout)
    if layout.whole and layout.batch_size > 1 and layout.batches(spec) and shape[:1] != (1,):
        raise ValueError(f"its shape is {show_shape(shape)}, expected a leading 1, so that -b can join steps along it")
    return Item(spec, shape, value.data)


def _own_shape(shape: Shape, spec: TensorSpec, layout: Layout) -> Shape:
    if fits(shape, spec.shape):
        return shape
    if not shape and fits((1,), spec.shape):
        return (1,)
    if layout.whole:
        if spec.shape[:1] == (-1,) and fits(shape, spec.shape[1:]):
            return (1, *shape)
        if spec.shape in ((), (-1,)) or shape == layout.given.get(spec.name):  # The metadata says little.
            return shape
    elif layout.batches(spec) and fits(shape, (1, *spec.shape)):
        return shape[1:]
    hint = ", without the batch dimension" if layout.signature.max_batch_size else ""
    raise ValueError(f"its shape is {show_shape(shape)}, expected {show_shape(spec.shape)}{hint}")


def _flat_shape(value: Value, patterns: list[Shape], spec: TensorSpec, layout: Layout) -> Shape:
    if patterns[0].count(-1) > 1:
        raise ValueError(f'{layout.ask_for_shapes([spec])}, or a "shape" in the step')
    for pattern in patterns:
        row = math.prod(size for size in pattern if size != -1)
        shape = tuple(value.count // max(row, 1) if size == -1 else size for size in pattern)
        if math.prod(shape) == value.count:
            return shape
    wanted = f"{'a multiple of ' * (-1 in pattern)}{row:,} for {spec.datatype}{show_shape(pattern)}"
    flag = " (from --shape)" * (spec.name in layout.given)
    raise ValueError(f"it has {value.count:,} values ({len(value.data):,} bytes), expected {wanted}{flag}")


def _output(given: Any, name: str, layout: Layout) -> Item:
    specs = layout.signature.outputs
    spec = next((spec for spec in specs if spec.name == name), None)
    if spec is None and not layout.whole:
        raise ValueError(f"the model has no such output, expected one of {[spec.name for spec in specs]}")
    spec = spec or TensorSpec(name, "", ())
    if (datatype := read_datatype(given, spec.datatype)) != spec.datatype:
        spec = replace(spec, datatype=datatype)
    count = None if layout.whole or spec.is_shape_tensor else _count(spec.shape)
    value = read_value(given, datatype, count)
    if count not in (None, value.count):
        raise ValueError(f"it has {value.count:,} values, expected {count:,} for {datatype}{show_shape(spec.shape)}")
    return Item(spec, (value.count,), value.data)


def _time(written: Written) -> float | None:
    if (given := written.inputs.get("timestamp")) is None:
        return None
    time = given[0] if isinstance(given, list) and len(given) == 1 else given
    if type(time) not in (int, float) or not 0 <= time <= limits.TIMESTAMP_MS:
        raise LoadgenError(
            f'{written.origin}: "timestamp" is {reprlib.repr(given)}, '
            f"expected [milliseconds from the start], from 0 to {limits.TIMESTAMP_MS:,}."
        )
    return float(time)
