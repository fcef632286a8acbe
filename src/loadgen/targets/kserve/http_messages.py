"""KServe's HTTP bodies: a JSON header, then any binary tensors (Triton's binary tensor data extension)."""

import html
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import numpy as np

from loadgen.errors import LoadgenError
from loadgen.inputs.tensors import DTYPES, from_array, to_array
from loadgen.inputs.workload import Request, Tensor
from loadgen.targets.base import Job, SequenceStep, place_parameters
from loadgen.targets.heads import http_head, infer_path
from loadgen.targets.varying import Varying, without_tail
from loadgen.wire.framing import SMALL_BYTES, Buffer

dumps = json.JSONEncoder(separators=(",", ":")).encode
_MAX_WORDS = 1000


@dataclass(frozen=True)
class _Body:
    inputs: bytes  # The JSON from its start to the end of the inputs, or to where they vary.
    binary: list[Buffer]
    binary_size: int


class Messages:
    def __init__(self, job: Job) -> None:
        plan, self._job = job.plan, job
        self._varying = Varying(job)
        self.varies = self._varying.active
        self._as_json = plan.transport.input_format == "json"
        self._bodies = [self._body(index, request) for index, request in enumerate(self._varying.requests)]

        self._parameters = dict(plan.data.parameters)
        if not job.outputs and plan.transport.output_format != "json":
            self._parameters["binary_data_output"] = True
        self._end = self._ending({})
        self.path = infer_path(job.endpoint, plan.model, plan.version)
        self._head = http_head(plan.connection, job.endpoint, self.path, any(body.binary for body in self._bodies))

    def _body(self, index: int, request: Request) -> _Body:
        described: list[dict[str, Any]] = []
        binary: list[Buffer] = []
        for tensor in request.inputs:
            described.append({"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype})
            if tensor.place is not None:
                described[-1]["parameters"] = place_parameters(tensor.place)
            elif self._as_json:
                described[-1]["data"] = json_values(tensor)
            else:
                described[-1]["parameters"] = {"binary_data_size": tensor.size}
                binary += tensor.chunks
        inputs = dumps(described)
        if self.varies and self._as_json:
            variation = self._varying.variations[index]
            if variation.datatype == "BYTES":
                inputs = inputs.removesuffix('"]}]')[: -variation.size]
            else:
                inputs = inputs.removesuffix(dumps(described[-1]["data"][-variation.elements :])[1:] + "}]")
        else:
            binary = without_tail(binary, self._varying.tail_size(index))
        size = sum(map(len, binary))
        joined = bool(request.inputs) and not self._as_json and not request.inputs[0].place and size <= SMALL_BYTES
        return _Body(b'{"inputs":' + inputs.encode(), [b"".join(binary)] if joined else binary, size)

    def outputs(self, slot: int) -> bytes:
        as_json = self._job.plan.transport.output_format == "json"
        form = {} if as_json else {"parameters": {"binary_data": True}}
        described = [
            {"name": name} | ({"parameters": place_parameters(place)} if place else form)
            for name, place in self._job.output_places(slot).items()
        ]
        return b',"outputs":' + dumps(described).encode() if described else b""

    def _ending(self, more: dict[str, int | bool]) -> bytes:
        parameters = self._parameters | more
        return f',"parameters":{dumps(parameters)}}}'.encode() if parameters else b"}"

    def frame(self, request: int, outputs: bytes, step: SequenceStep | None) -> tuple[Sequence[Buffer], int]:
        """The whole request, head included, and its size."""
        body = self._bodies[request]
        rest, tail = outputs + (self._end if step is None else self._ending(step.parameters)), b""
        if self.varies and self._as_json:
            rest = self._json_tail(request) + rest
        elif self.varies:
            tail = self._varying.tail(request)
        json_size = len(body.inputs) + len(rest)
        size = json_size + body.binary_size + len(tail)
        head = self._head + (b"inference-header-content-length: %d\r\n" % json_size if body.binary else b"")
        head += b"content-length: %d\r\n\r\n" % size
        parts = (head, body.inputs, rest, *body.binary, tail)
        return ((b"".join(parts),) if size <= SMALL_BYTES else parts), len(head) + size

    def _json_tail(self, request: int) -> bytes:
        datatype, tail = self._varying.variations[request].datatype, self._varying.tail(request)
        if datatype == "BYTES":
            return tail + b'"]}]'
        return dumps(np.frombuffer(tail, DTYPES[datatype]).tolist())[1:].encode() + b"}]"


def json_values(tensor: Tensor) -> list[Any]:
    values: list[Any] = to_array(tensor).ravel().tolist()
    try:
        return [value.decode() for value in values] if tensor.datatype == "BYTES" else values
    except UnicodeDecodeError:
        raise LoadgenError(
            f"input '{tensor.name}' holds bytes that are not UTF-8, which JSON cannot carry.\n"
            "Send it with --input-tensor-format binary."
        ) from None


def decode(body: bytes, json_size: bytes | None) -> list[Tensor]:
    """Outputs that went to shared memory come with no data."""
    try:
        position = len(body) if json_size is None else int(json_size)
        if not 0 <= position <= len(body):
            raise ValueError
        tensors = []
        for output in json.loads(body[:position])["outputs"]:
            name, datatype = str(output["name"]), str(output["datatype"])
            size = (output.get("parameters") or {}).get("binary_data_size")
            chunks: tuple[bytes, ...] = ()
            if size is not None:
                if not 0 <= size <= len(body) - position:
                    raise ValueError
                chunks, position = (body[position : position + size],), position + size
            elif output.get("data") is not None:
                chunks = _raw(name, datatype, output["data"])
            tensors.append(Tensor(name, datatype, tuple(map(int, output["shape"])), chunks))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise ValueError(f"it is not a KServe inference response: {body[:60]!r}") from None
    return tensors


def _raw(name: str, datatype: str, data: Any) -> tuple[bytes, ...]:
    with np.errstate(over="ignore"):
        array = np.array(data, DTYPES[datatype]).ravel()
    if datatype == "BYTES":
        array[:] = [(value if isinstance(value, str) else dumps(value)).encode() for value in array]
    return from_array(name, datatype, array).chunks


def refusal(status: int, body: str, url: str) -> str:
    """The server's own words where it gave them as KServe says. Otherwise a proxy spoke: the status and the URL."""
    try:
        words = json.loads(body)["error"]
    except (ValueError, LookupError, TypeError, RecursionError):
        title = re.search(r"<title>([^<]*)", body, re.IGNORECASE)
        words = html.unescape(title[1]) if title else "" if body.lstrip().startswith("<") else body
    else:
        if status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
            return str(words)[:_MAX_WORDS]
    words = " ".join(str(words).split())[:_MAX_WORDS]
    return f"HTTP status {status} from {url}" + (f": {words}" if words else "")
