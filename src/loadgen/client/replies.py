"""From a reply's bytes to arrays."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from loadgen.client.forms import Form
from loadgen.client.slices import Device, Slice
from loadgen.client.slots import Reply
from loadgen.inputs.tensors import DTYPES, item_bytes, to_array
from loadgen.inputs.workload import Tensor
from loadgen.targets.kserve import grpc as grpc_messages
from loadgen.targets.kserve import http as http_messages
from loadgen.targets.kserve.grpc import varint

_RAW_OUTPUT = b"\x32"  # Field 6, length-delimited.
_SHORT_BYTES = 4096


@dataclass(frozen=True)
class _Template:
    """A reply that differs from an earlier one only in its tensors' data need not be parsed again."""

    size: int
    json_size: bytes | None
    fixed: list[tuple[bytes, int]]  # With their offsets.
    outputs: list[tuple[str, tuple[int, ...], np.dtype[Any], int]]

    def read(self, body: bytes, json_size: bytes | None) -> dict[str, Any] | None:
        if len(body) != self.size or json_size != self.json_size:
            return None
        for piece, offset in self.fixed:
            if not body.startswith(piece, offset):
                return None
        return {name: np.ndarray(shape, dtype, body, offset).copy() for name, shape, dtype, offset in self.outputs}


class Replies:
    def __init__(self, grpc: bool, device: Device | None) -> None:
        self._grpc, self._device = grpc, device
        self._decode = (lambda body, _: grpc_messages.decode(body)) if grpc else http_messages.decode
        self._decode_again = lru_cache(256)(self._decode)  # With the data in a slice, replies repeat.

    def read(self, reply: Reply, form: Form, memory: Slice | None, copy: bool) -> dict[str, Any]:
        """Raises ValueError. Without `copy`, what lies in the slice is given as views."""
        if form.template and (arrays := form.template.read(*reply)) is not None:
            return arrays  # type: ignore[no-any-return]
        tensors = (self._decode_again if memory and len(reply[0]) <= _SHORT_BYTES else self._decode)(*reply)
        arrays = {tensor.name: self._array(tensor, form, memory, copy) for tensor in tensors}
        if form.template is None and memory is None and self._device is None:
            form.template = self._learn(tensors, *reply) or False
        return arrays

    def _array(self, tensor: Tensor, form: Form, memory: Slice | None, copy: bool) -> Any:
        part = form.outputs.get(tensor.name)
        if memory is None or part is None or part.offset is None:
            array = to_array(tensor)
            if tensor.datatype == "BYTES":
                return array
            return array.copy() if self._device is None else self._device.upload(array)
        size = math.prod(tensor.shape) * (item_bytes(part.datatype) or 0)
        if tensor.datatype != part.datatype or size > part.size:
            raise ValueError(f"output {tensor.name!r} is {tensor}, not {part.datatype} in up to {part.size:,} bytes")
        view = memory.view(part.offset, part.datatype, tensor.shape)
        return memory.copy(view) if copy else view

    def _learn(self, tensors: list[Tensor], body: bytes, json_size: bytes | None) -> _Template | None:
        """None unless the reply is a description with no data, and then the raw data of each tensor."""
        tags = [_RAW_OUTPUT + varint(tensor.size) if self._grpc else b"" for tensor in tensors]
        position = len(body) - sum(len(tag) + tensor.size for tag, tensor in zip(tags, tensors, strict=True))
        if position <= 0 or not self._describes_only(body[:position], len(tensors), json_size):
            return None
        template = _Template(len(body), json_size, [(body[:position], 0)], [])
        for tag, tensor in zip(tags, tensors, strict=True):
            if not item_bytes(tensor.datatype) or not body.startswith(tag + tensor.data, position):
                return None
            if tag:
                template.fixed.append((tag, position))
            template.outputs.append((tensor.name, tensor.shape, DTYPES[tensor.datatype], position + len(tag)))
            position += len(tag) + tensor.size
        return template

    def _describes_only(self, start: bytes, count: int, json_size: bytes | None) -> bool:
        if not self._grpc:
            return json_size == b"%d" % len(start)
        try:
            return [tensor.chunks for tensor in grpc_messages.decode(start)] == [()] * count
        except ValueError:
            return False
