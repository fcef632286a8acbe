"""KServe's gRPC messages. Protobuf merges what is concatenated, so a request is a prebuilt body and a short suffix."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse

from loadgen.inputs.tensors import DTYPES, from_array
from loadgen.inputs.workload import Request, Tensor
from loadgen.plan import Parameter
from loadgen.targets.base import Job, SequenceStep, place_parameters
from loadgen.targets.varying import Varying, without_tail
from loadgen.wire.framing import SMALL_BYTES, Buffer
from loadgen.wire.grpc import PREFIX

RAW_INPUT = b"\x3a"  # Field 7 of a ModelInferRequest.
ID_FIELD = b"\x1a\x0c%012x"  # Field 3, of a response too. Its width is fixed, so that a frame's length is.
RESPONSE = b"\x12"  # Field 2 of a ModelStreamInferResponse.
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_CONTENT_FIELDS = {"BOOL": "bool", "INT64": "int64", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64"}
_GZIP_WINDOW, _ZLIB_WINDOW = 31, 15
_STORED_BLOCK = struct.Struct("<?HH")  # Whether it is the last, its length, and the length's complement.
_MOST_STORED = 0xFFFF


class Messages:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._varying = Varying(job)
        self.varies = self._varying.active
        self._bodies = [self._body(index, request) for index, request in enumerate(self._varying.requests)]
        self._sizes = [sum(map(len, body)) for body in self._bodies]
        compression = job.plan.transport.compression
        self._packed = [_Packed(body, compression == "gzip") for body in self._bodies if compression != "none"]

    def _body(self, index: int, request: Request) -> list[Buffer]:
        plan = self._job.plan
        message = ModelInferRequest(model_name=plan.model, model_version=plan.version)
        set_parameters(message.parameters, plan.data.parameters)
        if plan.transport.streaming:
            set_parameters(message.parameters, {"triton_enable_empty_final_response": True})
        raw: list[Buffer] = []
        for tensor in request.inputs:
            described = message.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            if tensor.place is None:
                raw += [RAW_INPUT + varint(tensor.size), *tensor.chunks]
            else:
                set_parameters(described.parameters, place_parameters(tensor.place))
        parts = without_tail([message.SerializeToString(), *raw], self._varying.tail_size(index))
        return [b"".join(parts)] if sum(map(len, parts)) <= SMALL_BYTES else parts

    def outputs(self, slot: int) -> bytes:
        message = ModelInferRequest()
        for name, place in self._job.output_places(slot).items():
            set_parameters(message.outputs.add(name=name).parameters, place_parameters(place) if place else {})
        return bytes(message.SerializeToString())

    def frame(self, request: int, suffix: bytes, step: SequenceStep | None) -> tuple[Sequence[Buffer], int]:
        """The whole message with gRPC's prefix, and its size."""
        if step is not None:
            message = ModelInferRequest()
            set_parameters(message.parameters, step.parameters)
            suffix += message.SerializeToString()
        if self.varies:
            suffix = self._varying.tail(request) + suffix
        if self._packed:
            return self._packed[request].frame(suffix)
        size = self._sizes[request] + len(suffix)
        return (PREFIX.pack(0, size), *self._bodies[request], suffix), PREFIX.size + size


class _Packed:
    """A body compressed once. Each suffix follows it in stored blocks (RFC 1951 section 3.2.4)."""

    def __init__(self, body: list[Buffer], gzip: bool) -> None:
        whole = b"".join(body)
        compressor = zlib.compressobj(wbits=_GZIP_WINDOW if gzip else _ZLIB_WINDOW)
        self._start = compressor.compress(whole) + compressor.flush(zlib.Z_SYNC_FLUSH)
        self._gzip, self._size = gzip, len(whole)
        self._checksum = zlib.crc32(whole) if gzip else zlib.adler32(whole)

    def frame(self, suffix: bytes) -> tuple[Sequence[Buffer], int]:
        length, end = len(suffix), b""
        for start in range(0, length + 1, _MOST_STORED):
            block = suffix[start : start + _MOST_STORED]
            end += _STORED_BLOCK.pack(len(block) < _MOST_STORED, len(block), len(block) ^ 0xFFFF) + block
        if self._gzip:
            end += zlib.crc32(suffix, self._checksum).to_bytes(4, "little")
            end += (self._size + length).to_bytes(4, "little")
        else:
            end += zlib.adler32(suffix, self._checksum).to_bytes(4, "big")
        size = len(self._start) + len(end)
        return (PREFIX.pack(1, size), self._start, end), PREFIX.size + size


def decode(message: bytes) -> list[Tensor]:
    try:
        return outputs_of(ModelInferResponse.FromString(message))
    except DecodeError:
        raise ValueError("it is not a ModelInferResponse") from None


def decode_streamed(message: bytes) -> list[Tensor]:
    """For a message that has been parsed once. Its bytes are what is kept, since protobuf's objects do not pickle."""
    return outputs_of(ModelStreamInferResponse.FromString(message).infer_response)


def without_cut_field(start: bytes) -> bytes:
    """A whole ModelStreamInferResponse from the start of one: its response, less the field that was cut."""
    if not start.startswith(RESPONSE):
        raise DecodeError("an error too long to read")
    first = whole = _read_varint(start, 1)[1]
    with suppress(IndexError):
        while True:  # Every field of a ModelInferResponse has a tag of one byte, and a length.
            length, position = _read_varint(start, whole + 1)
            if position + length > len(start):
                break
            whole = position + length
    return RESPONSE + varint(whole - first) + start[first:whole]


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Its value, and where it ends. One too long for 64 bits ends there, and protobuf refuses what follows."""
    value = 0
    for place in range(10):
        value |= (data[position + place] & 0x7F) << 7 * place
        if data[position + place] < 0x80:
            break
    return value, position + place + 1


def outputs_of(response: Any) -> list[Tensor]:
    """Outputs that went to shared memory come with no data."""
    raw = response.raw_output_contents
    return [
        Tensor(output.name, output.datatype, tuple(output.shape), (raw[index],) if index < len(raw) else _typed(output))
        for index, output in enumerate(response.outputs)
    ]


def _typed(output: Any) -> tuple[bytes, ...]:
    datatype = output.datatype
    if not output.HasField("contents") or datatype not in DTYPES:
        return ()
    kind = _CONTENT_FIELDS.get(datatype, datatype.lower().rstrip("0123456789"))
    values = list(getattr(output.contents, f"{kind}_contents", ()))
    try:
        return from_array(output.name, datatype, np.array(values, DTYPES[datatype])).chunks
    except OverflowError:
        raise ValueError(f"output {output.name!r} holds a value that is no {datatype}") from None


def set_parameters(parameters: Any, values: Mapping[str, Parameter]) -> None:
    for name, value in values.items():
        setattr(parameters[name], _PARAMETER_FIELDS[type(value)], value)


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
