"""A request's bytes. What describes its tensors is encoded once for each form and region."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import isfinite
from typing import Any

import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest

from loadgen.client.forms import Form, Part
from loadgen.client.settings import Settings
from loadgen.errors import LoadgenError
from loadgen.inputs.workload import Place, Tensor
from loadgen.plan import Parameter
from loadgen.targets.base import place_parameters
from loadgen.targets.connection import http_head
from loadgen.targets.kserve.grpc import RAW_INPUT, set_parameters, varint
from loadgen.targets.kserve.http import dumps, infer_path, json_values
from loadgen.wire.grpc import PREFIX

_CACHED = 4096


class GrpcMessages:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start = lru_cache(_CACHED)(self._describe)

    def _describe(self, form: Form, region: str) -> tuple[bytes, list[bytes]]:
        message = ModelInferRequest(model_name=self._settings.model, model_version=self._settings.version)
        for part in form.inputs:
            described = message.inputs.add(name=part.name, datatype=part.datatype, shape=part.shape)
            set_parameters(described.parameters, _place(part, region))
        for part in form.outputs.values():
            set_parameters(message.outputs.add(name=part.name).parameters, _place(part, region))
        tags = [RAW_INPUT + varint(part.size) for part in form.inputs if part.offset is None]
        return message.SerializeToString(), tags

    def frame(self, form: Form, region: str, data: Sequence[bytes], parameters: dict[str, Parameter]) -> list[bytes]:
        """`data` is of the inputs that travel in the message."""
        start, tags = self._start(form, region)
        parts = [start]
        for pair in zip(tags, data, strict=True):
            parts += pair
        if parameters:
            message = ModelInferRequest()
            set_parameters(message.parameters, parameters)
            parts.append(message.SerializeToString())
        return [PREFIX.pack(0, sum(map(len, parts))), *parts]


class HttpMessages:
    def __init__(self, settings: Settings, binary: bool) -> None:
        """`binary` is whether the server takes binary tensors."""
        self._binary, endpoint = binary, settings.endpoint
        self._head = http_head(
            settings.connection, endpoint, infer_path(endpoint, settings.model, settings.version), binary
        )
        self._start = lru_cache(_CACHED)(self._describe)

    def _describe(self, form: Form, region: str, *data: bytes) -> bytes:
        """The JSON, without its last brace. Any `data` goes into it."""
        inputs: list[dict[str, Any]] = []
        remaining = iter(data)
        for part in form.inputs:
            inputs.append({"name": part.name, "shape": part.shape, "datatype": part.datatype})
            if part.offset is not None or self._binary:
                inputs[-1]["parameters"] = _place(part, region) or {"binary_data_size": part.size}
            else:
                inputs[-1]["data"] = _as_json(part, next(remaining))
        outputs = [
            {"name": name, "parameters": _place(part, region) or {"binary_data": self._binary}}
            for name, part in form.outputs.items()
        ]
        return dumps({"inputs": inputs} | ({"outputs": outputs} if outputs else {})).encode()[:-1]

    def frame(self, form: Form, region: str, data: Sequence[bytes], parameters: dict[str, Parameter]) -> list[bytes]:
        if self._binary and not form.outputs:
            parameters = parameters | {"binary_data_output": True}
        end = b',"parameters":%b}' % dumps(parameters).encode() if parameters else b"}"
        if not self._binary:
            text = self._describe(form, region, *data) + end
            return [self._head, b"content-length: %d\r\n\r\n" % len(text), text]
        text = self._start(form, region) + end
        sizes = len(text), len(text) + sum(map(len, data))
        return [self._head, b"inference-header-content-length: %d\r\ncontent-length: %d\r\n\r\n" % sizes, text, *data]


def check_parameters(parameters: Mapping[str, object]) -> dict[str, Parameter]:
    checked: dict[str, Parameter] = {}
    for name, given in parameters.items():
        value: Any = given.item() if isinstance(given, np.generic) else given
        kind = type(value)
        fitting = (kind is int and -(2**63) <= value < 2**63) or (kind is float and isfinite(value))
        if not isinstance(name, str) or not (fitting or kind in (bool, str)):
            raise LoadgenError(f"parameter {name!r} must be a bool, a str, a finite float or an int of 64 bits.")
        checked[name] = value
    return checked


def _place(part: Part, region: str) -> Mapping[str, Parameter]:
    return {} if part.offset is None else place_parameters(Place(region, part.offset, part.size))


def _as_json(part: Part, data: bytes) -> list[Any]:
    try:
        return json_values(Tensor(part.name, part.datatype, part.shape, (data,)))
    except LoadgenError:
        raise LoadgenError(f"input {part.name!r} is not UTF-8, and this server takes only JSON. Use gRPC.") from None
