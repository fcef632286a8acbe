"""Holds a request's arrays against the model's signature, and says where each tensor travels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from loadgen.client.settings import Settings
from loadgen.errors import LoadgenError
from loadgen.inputs.shapes import fits
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.tensors import DTYPES, from_array, item_bytes, show_shape
from loadgen.memory.layout import aligned

Shape = tuple[int, ...]

_DLPACK_HOST = (1, 3)  # Plain and pinned memory.


class Part(NamedTuple):
    """One tensor of a request."""

    name: str
    datatype: str
    shape: Shape
    size: int
    offset: int | None  # In the slice. None travels in the message.


@dataclass(eq=False)
class Form:
    """All of a request but its data. Requests with the same shapes share one."""

    inputs: tuple[Part, ...]
    outputs: Mapping[str, Part]  # Their shapes are the signature's. The reply has the real ones.
    size: int  # Of the slice that it needs.
    template: Any = None  # Of its first reply, or False if that has none. It belongs to replies.py.


class Forms:
    def __init__(self, signature: Signature, settings: Settings, device: Any) -> None:
        """`device` is the client's `Device`, if its regions are on a GPU."""
        self._signature, self._settings, self._device = signature, settings, device
        self._specs = {spec.name: spec for spec in signature.inputs}
        self._form = lru_cache(256)(self._make)

    def of_arrays(self, inputs: Mapping[str, Any]) -> tuple[Form, list[Any]]:
        """With the data of each input: an array, or bytes for BYTES."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise LoadgenError(f"inputs must be a dictionary of arrays by name. The model takes {self._names()}.")
        key, values = [], []
        for name, value in inputs.items():
            spec = self._specs.get(name) or self._spec(name)
            if spec.datatype == "BYTES":
                array = np.asarray(value, object)
                if not all(isinstance(each, bytes | str) for each in array.flat):
                    raise LoadgenError(f"input {name!r} is BYTES, so each of its elements must be bytes or str.")
                value = from_array(name, "BYTES", array).data
                key.append((name, array.shape, array.dtype, len(value)))
            else:
                if type(value) is not np.ndarray:
                    value = self._as_array(name, value)
                key.append((name, value.shape, value.dtype, value.nbytes))
            values.append(value)
        return self._form(tuple(key)), values

    def of_shapes(self, shapes: Mapping[str, Sequence[int]]) -> Form:
        """An input that is not named has its only possible shape, or is left out if it is optional."""
        shapes = {name: self._whole_shape(self._spec(name), shape) for name, shape in shapes.items()}
        batch = self._batch(shapes) if self._signature.max_batch_size else 1
        key = []
        for spec in (spec for spec in self._specs.values() if spec.name in shapes or not spec.optional):
            if not item_bytes(spec.datatype):
                raise LoadgenError(f"input {spec.name!r} is {spec.datatype}, which has no fixed size. Use infer().")
            shape = self._whole_shape(spec, shapes.get(spec.name, self._pattern(spec, batch)))
            key.append((spec.name, shape, DTYPES[spec.datatype], math.prod(shape) * DTYPES[spec.datatype].itemsize))
        return self._form(tuple(key))

    def _whole_shape(self, spec: TensorSpec, shape: Sequence[int]) -> Shape:
        if not np.iterable(shape) or not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise LoadgenError(
                f"input {spec.name!r} needs a shape of whole sizes, not {shape!r}.\n"
                f"Give it as borrow({{{spec.name!r}: SHAPE}}), to fit {show_shape(self._pattern(spec, -1))}."
            )
        return tuple(map(int, shape))

    def _spec(self, name: str) -> TensorSpec:
        if name not in self._specs:
            raise LoadgenError(f"model '{self._settings.model}' has no input {name!r}. It takes {self._names()}.")
        return self._specs[name]

    def _names(self) -> str:
        return ", ".join(map(repr, self._specs)) or "no inputs"

    def _as_array(self, name: str, value: Any) -> Any:
        on_gpu = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _DLPACK_HOST
        if on_gpu and self._device is None:
            raise LoadgenError(f"input {name!r} is on a GPU. Give shared_memory='cuda', or copy it to the host.")
        try:
            if on_gpu:
                return self._device.adopt(value)
            only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
            return np.from_dlpack(value) if only_dlpack else np.asarray(value)
        except (ValueError, TypeError, BufferError, RuntimeError) as error:
            raise LoadgenError(f"input {name!r} cannot be used as an array: {error}") from None

    def _make(self, key: tuple[tuple[str, Shape, np.dtype[Any], int], ...]) -> Form:
        shapes = {name: shape for name, shape, _, _ in key}
        if missing := [repr(name) for name, spec in self._specs.items() if not spec.optional and name not in shapes]:
            raise LoadgenError(f"model '{self._settings.model}' also needs input {', '.join(missing)}.")
        for name, shape, dtype, _ in key:
            self._check(self._specs[name], shape, dtype)
        batch = self._batch(shapes) if self._signature.max_batch_size else 1
        end = 0

        def part(spec: TensorSpec, shape: Shape, size: int) -> Part:
            nonlocal end
            if self._settings.memory is None or not size or not item_bytes(spec.datatype):
                return Part(spec.name, spec.datatype, shape, size, None)
            offset, end = end, end + aligned(size)
            return Part(spec.name, spec.datatype, shape, size, offset)

        inputs = tuple(part(self._specs[name], shape, size) for name, shape, _, size in key)
        # A server with no config may list outputs that it does not give, so it is left to choose.
        listed = self._signature.outputs if self._signature.max_batch_size is not None else ()
        outputs = {spec.name: part(spec, spec.shape, batch * self._output_bytes(spec)) for spec in listed}
        return Form(inputs, outputs, end)

    def _output_bytes(self, spec: TensorSpec) -> int:
        """For one item of a batch, or 0 when it is not known."""
        if spec.is_shape_tensor:
            return 0
        if -1 in spec.shape:
            return self._settings.output_bytes or 0
        return math.prod(spec.shape) * (item_bytes(spec.datatype) or 0)

    def _pattern(self, spec: TensorSpec, batch: int) -> Shape:
        return (batch, *spec.shape) if self._signature.max_batch_size and not spec.is_shape_tensor else spec.shape

    def _check(self, spec: TensorSpec, shape: Shape, dtype: np.dtype[Any]) -> None:
        if spec.datatype not in DTYPES:
            raise LoadgenError(f"input {spec.name!r} has the datatype {spec.datatype!r}, which is not KServe's.")
        if dtype != DTYPES[spec.datatype]:
            raise LoadgenError(
                f"input {spec.name!r} is {dtype}, but the model takes {spec.datatype}.\n"
                f"Convert it with .astype('{DTYPES[spec.datatype]}')."
            )
        pattern = self._pattern(spec, -1)
        if not fits(shape, pattern) and not spec.is_shape_tensor:
            advice = "\nThe first dimension is the batch: array[None] adds it." if pattern != spec.shape else ""
            raise LoadgenError(
                f"input {spec.name!r} has the shape {show_shape(shape)}, "
                f"but the model takes {show_shape(pattern)}.{advice if fits(shape, spec.shape) else ''}"
            )

    def _batch(self, shapes: Mapping[str, Shape]) -> int:
        sizes = {name: shape[0] for name, shape in shapes.items() if shape and not self._specs[name].is_shape_tensor}
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{name!r} has {size}" for name, size in sizes.items())
            raise LoadgenError(f"the inputs differ in their batch size, which is the first dimension: {listed}.")
        batch, most = next(iter(sizes.values()), 1), self._signature.max_batch_size or 1
        if not 1 <= batch <= most:
            raise LoadgenError(f"the batch size is {batch}, but model '{self._settings.model}' takes 1 to {most}.")
        return batch
