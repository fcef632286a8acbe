"""Follows an application's KServe calls from their first byte to their last, and tells a `Listener`."""

import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol
from urllib.parse import unquote

import msgspec
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from loadgen.errors import REFUSED, Failure
from loadgen.secrecy import without_secrets
from loadgen.targets.connection import refusal
from loadgen.targets.kserve.grpc import RAW_INPUT, SERVICE, whole_fields, without_cut_field
from loadgen.targets.kserve.watched.bodies import HEAD_BYTES, MOST_BYTES, Body, Budget, GrpcMessages
from loadgen.targets.kserve.watched.regions import Registration, WatchedRegions
from loadgen.targets.kserve.watched.requests import WatchedRequest, from_grpc, from_http
from loadgen.wire.exchanges import Exchange, Headers
from loadgen.wire.grpc import status_failure

_INFERENCE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/(infer|generate|generate_stream)$")
_REGION = re.compile(r"/v2/(system|cuda)sharedmemory(?:/region/([^/]+))?/(register|unregister)$")
_GRPC_REGION = re.compile(r"/(System|Cuda)SharedMemory(Register|Unregister)$")
_CONTROL_KINDS = {
    "readiness": re.compile(r"/(health/live|ready|ServerLive|ServerReady|ModelReady|grpc\.health\.v1\.Health/Check)$"),
    "statistics": re.compile(r"/(stats|ModelStatistics)$"),
    "metadata": re.compile(r"/(v2|v2/models/[^/]+(/versions/[^/]+)?(/config)?|(Server|Model)Metadata|ModelConfig)/?$"),
}
_USUAL_HEADER = re.compile(r":|(host|te|connection|user-agent|grpc-timeout|(accept|content|inference-header).*)$")
_JSON_SIZE = b"inference-header-content-length"
_MOST_ON_A_STREAM = 100_000
_SILENT_NS = 30_000_000_000


class Phase(IntEnum):
    """What a call is doing."""

    SERVER = 0
    MOVING = 1
    CONNECTING = 2
    CONTROL = 3


@dataclass(slots=True)
class Inference:
    began_ns: int
    protocol: str
    streaming: bool = False
    request: WatchedRequest | None = None  # Set once it has been read.
    phase: Phase | None = None
    sent_ns: int | None = None  # Its last byte.
    reply_ns: int | None = None  # The first byte of the reply, or of its last response.
    sent_bytes: int = 0
    received_bytes: int = 0
    json_reply_bytes: int = 0
    compressed_reply: bool = False
    responses: int = 0  # This and the next three are for a stream.
    first_response_ns: int | None = None
    last_response_ns: int = 0
    open_ended: bool = False  # It has had a response, and did not ask to be told which is the last.
    failure: Failure | None = None
    given_up: bool = False
    read_ns: int = 0  # When its inputs were read from their regions.
    headers: Headers = field(default_factory=dict, repr=False)  # Kept only to take their values out of an error.


def without_header_values(inference: Inference, text: str) -> str:
    """A server may quote a credential in its error."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in inference.headers.items()}
    return without_secrets(text, {name: value for name, value in headers.items() if not _USUAL_HEADER.match(name)})


class Listener(Protocol):
    def shift(self, old: Phase | None, new: Phase | None, at_ns: int) -> None:
        """A call changes its phase. None is before its start, and after its end."""

    def began(self, inference: Inference) -> None: ...

    def sent(self, inference: Inference) -> None:
        """Its request has been read whole. Not called for one that ends before that."""

    def responded(self, inference: Inference, at_ns: int) -> None:
        """A response on a stream, before it is entered in the Inference."""

    def ended(self, inference: Inference, at_ns: int) -> None: ...

    def unread(self, inference: Inference, why: str) -> None:
        """In place of `ended`, for a request whose model or end cannot be told."""

    def controlled(self, kind: str, duration_ns: int) -> None: ...


class Calls:
    """What all connections share. `begin` is for a `ConnectionReader`."""

    def __init__(self, listener: Listener, regions: WatchedRegions, keep_values: bool) -> None:
        self.listener, self.regions, self.keep_values = listener, regions, keep_values
        self.budget = Budget()

    def begin(self, path: str, headers: Headers, at_ns: int) -> Exchange:
        path = path.partition("?")[0]
        if path.endswith(f"{SERVICE}/ModelInfer"):
            return _GrpcInference(self, headers, at_ns)
        if path.endswith(f"{SERVICE}/ModelStreamInfer"):
            return _Stream(self, headers)
        if named := _INFERENCE.search(path):
            return _HttpInference(self, named, headers, at_ns)
        return _ControlCall(self, path, at_ns)

    def start(self, inference: Inference) -> Inference:
        self.listener.began(inference)
        self.enter(inference, Phase.MOVING, inference.began_ns)
        return inference

    def enter(self, inference: Inference, phase: Phase | None, at_ns: int) -> None:
        if phase is not inference.phase:
            self.listener.shift(inference.phase, phase, at_ns)
            inference.phase = phase

    def read(self, inference: Inference, request: WatchedRequest, size: int, at_ns: int) -> None:
        inference.request, inference.sent_bytes, inference.sent_ns = request, size, at_ns
        self.enter(inference, Phase.SERVER, at_ns)
        self.listener.sent(inference)

    def end(self, inference: Inference, at_ns: int) -> None:
        self.enter(inference, None, at_ns)
        if inference.request is None or not inference.request.model:
            self.listener.unread(inference, "they name no model")
        else:
            self.listener.ended(inference, at_ns)

    def break_off(self, inference: Inference, failure: Failure | None, at_ns: int) -> None:
        inference.failure = inference.failure or failure
        inference.given_up = inference.failure is None
        self.end(inference, at_ns)

    def lose(self, inference: Inference, why: str, at_ns: int) -> None:
        self.enter(inference, None, at_ns)
        self.listener.unread(inference, why)


_CONNECTION_LOST = "their connection could not be followed"


class _Unary:
    """An exchange that is one inference. A subclass collects its request, and judges its reply."""

    def __init__(self, calls: Calls, protocol: str, headers: Headers, at_ns: int) -> None:
        self._calls, self._inference = calls, calls.start(Inference(at_ns, protocol, headers=headers))
        self._status = 0

    def _drop_request(self) -> None:
        """Frees what has been collected of a request that will not be read."""

    def reply_began(self, status: int, headers: Headers, at_ns: int) -> None:
        self._status = status

    def reply_data(self, data: bytes, at_ns: int) -> None:
        inference = self._inference
        inference.received_bytes += len(data)
        if inference.reply_ns is None:
            inference.reply_ns = at_ns
            self._calls.enter(inference, Phase.MOVING, at_ns)

    def broken(self, failure: Failure | None, at_ns: int) -> None:
        self._drop_request()
        self._calls.break_off(self._inference, failure, at_ns)

    def lost(self, at_ns: int) -> None:
        self._drop_request()
        self._calls.lose(self._inference, _CONNECTION_LOST, at_ns)


class _HttpInference(_Unary):
    def __init__(self, calls: Calls, named: re.Match[str], headers: Headers, at_ns: int) -> None:
        super().__init__(calls, "http", headers, at_ns)
        self._path, self._has_tensors, self._in_pieces = named[0], named[3] == "infer", named[3] == "generate_stream"
        self._inference.request = WatchedRequest(unquote(named[1]), unquote(named[2] or ""))
        self._compressed = _is_compressed(headers)
        self._json_size = _size(headers, _JSON_SIZE)
        only_json = self._json_size is not None and not (calls.keep_values or self._compressed)
        self._body = Body(calls.budget, (self._json_size or 1) if only_json else MOST_BYTES)
        self._refusal = b""
        self._json_reply_size: int | None = None

    def request_data(self, data: bytes, at_ns: int) -> None:
        self._body.add(data)

    def request_ended(self, at_ns: int) -> None:
        request = self._inference.request
        assert request is not None
        with suppress(ValueError):  # The request is still timed. If it is malformed, the server's refusal says so.
            body, whole = self._body.take(self._compressed)
            if self._has_tensors:
                request = from_http(request.model, request.version, body, self._json_size or len(body), whole)
        self._calls.read(self._inference, request, self._body.size, at_ns)

    def _drop_request(self) -> None:
        self._body.take()

    def reply_began(self, status: int, headers: Headers, at_ns: int) -> None:
        self._status, self._inference.reply_ns = status, at_ns
        self._json_reply_size = _size(headers, _JSON_SIZE)
        self._inference.compressed_reply = _is_compressed(headers)
        if not self._in_pieces:  # Between pieces, the application waits for the server.
            self._calls.enter(self._inference, Phase.MOVING, at_ns)

    def reply_data(self, data: bytes, at_ns: int) -> None:
        super().reply_data(data, at_ns)
        if self._status != 200:
            self._refusal += data[: max(0, HEAD_BYTES - len(self._refusal))]
        elif self._in_pieces and data.startswith(b'data: {"error":'):
            self._inference.failure = Failure(REFUSED, refusal(200, data[6:].decode(errors="replace"), self._path))

    def reply_ended(self, trailers: Headers, at_ns: int) -> None:
        self._drop_request()
        inference = self._inference
        if self._status != 200:
            words = refusal(self._status, self._refusal.decode(errors="replace"), self._path)
            inference.failure = Failure(f"http_{self._status}", words)
        elif self._json_reply_size is not None:  # A short header holds no values, only names and shapes.
            inference.json_reply_bytes = self._json_reply_size * (self._json_reply_size > HEAD_BYTES)
        elif self._has_tensors and not (inference.request and inference.request.output_region):
            inference.json_reply_bytes = inference.received_bytes
        inference.reply_ns = at_ns if self._in_pieces else inference.reply_ns
        self._calls.end(inference, at_ns)


def _is_compressed(headers: Headers) -> bool:
    return headers.get(b"content-encoding", b"identity") != b"identity"


def _size(headers: Headers, name: bytes) -> int | None:
    value = headers.get(name, b"").strip()
    return int(value) if value.isdigit() and len(value) < 19 else None


def _grpc_request(body: Body, compressed: bool) -> WatchedRequest:
    """One that names no model, if it cannot be read."""
    try:
        message, whole = body.take(compressed)
        start = bytes(message)
        return from_grpc(start if whole else start[: whole_fields(start, 0)], whole)
    except ValueError:
        return WatchedRequest("", "")


class _GrpcInference(_Unary):
    def __init__(self, calls: Calls, headers: Headers, at_ns: int) -> None:
        super().__init__(calls, "grpc", headers, at_ns)
        self._messages = GrpcMessages(calls.budget, MOST_BYTES, lambda _: None, self._message)
        self._may_skip = not calls.keep_values

    def request_data(self, data: bytes, at_ns: int) -> None:
        self._messages.feed(data, at_ns)
        if self._may_skip and (body := self._messages.body) and body.size >= HEAD_BYTES:
            self._may_skip, head = False, body.peek()
            if head.startswith(RAW_INPUT, whole_fields(head, 0)) and not self._messages.compressed:
                body.limit = 0  # Only the tensors' data is left.

    def _message(self, body: Body, compressed: bool, at_ns: int) -> None:
        request = _grpc_request(body, compressed)
        if self._inference.sent_ns is None:
            self._calls.read(self._inference, request, body.size, at_ns)

    def request_ended(self, at_ns: int) -> None: ...

    def _drop_request(self) -> None:
        if body := self._messages.drop():
            self._inference.request = _grpc_request(body, self._messages.compressed)

    def reply_ended(self, trailers: Headers, at_ns: int) -> None:
        self._drop_request()
        self._inference.failure = _grpc_failure(self._status, trailers)
        self._calls.end(self._inference, at_ns)


def _grpc_failure(status: int, trailers: Headers) -> Failure | None:
    if b"grpc-status" in trailers:
        return status_failure(trailers)
    return Failure(f"http_{status}", f"HTTP status {status} with no gRPC status")


class _Stream:
    """A ModelStreamInfer call. A response belongs to the oldest open request with its id.

    That holds where the replies keep their order, as they do unless the model is decoupled. A decoupled model's
    request ends at its final flag, which Triton sends by itself only on demand. Without it, the request ends at the
    last response that was seen.
    """

    def __init__(self, calls: Calls, headers: Headers) -> None:
        self._calls, self._headers = calls, headers
        self._requests = GrpcMessages(calls.budget, MOST_BYTES, self._request_began, self._request_read)
        self._responses = GrpcMessages(calls.budget, HEAD_BYTES, self._response_began, self._response_read)
        self._sending: Inference | None = None
        self._open: dict[str, deque[Inference]] = {}  # By id.
        self._waiting = 0  # How many those are.
        self._open_ended: dict[str, Inference] = {}  # By id, with the longest silent first.
        self._unmatched: set[str] = set()  # Ids that several requests to a decoupled model had at once.
        self._response_ns = self._status = 0

    def request_data(self, data: bytes, at_ns: int) -> None:
        self._requests.feed(data, at_ns)

    def reply_data(self, data: bytes, at_ns: int) -> None:
        self._responses.feed(data, at_ns)

    def _request_began(self, at_ns: int) -> None:
        self._sending = self._calls.start(Inference(at_ns, "grpc", streaming=True, headers=self._headers))

    def _request_read(self, body: Body, compressed: bool, at_ns: int) -> None:
        inference, self._sending, request = self._sending, None, _grpc_request(body, compressed)
        assert inference is not None
        self._calls.read(inference, request, body.size, at_ns)
        if request.id in self._open_ended:
            self._give_up_matching(request.id, at_ns)
        if request.id in self._unmatched or self._waiting >= _MOST_ON_A_STREAM:
            self._calls.lose(inference, _NO_ID, at_ns)
        else:
            self._open.setdefault(request.id, deque()).append(inference)
            self._waiting += 1

    def _give_up_matching(self, request_id: str, at_ns: int) -> None:
        if len(self._unmatched) < _MOST_ON_A_STREAM:
            self._unmatched.add(request_id)
        waiting = self._open.pop(request_id, deque())
        self._waiting -= len(waiting)
        for inference in filter(None, (self._open_ended.pop(request_id, None), *waiting)):
            self._calls.lose(inference, _NO_ID, at_ns)

    def _response_began(self, at_ns: int) -> None:
        self._response_ns = at_ns

    def _response_read(self, body: Body, compressed: bool, at_ns: int) -> None:
        try:
            message, whole = body.take(compressed)
            start = bytes(message)
            envelope = service_pb2.ModelStreamInferResponse.FromString(start if whole else without_cut_field(start))
        except (ValueError, DecodeError):
            self._close(lambda inference: self._calls.lose(inference, "a response could not be read", at_ns))
            return
        response = envelope.infer_response
        flag = response.parameters.get("triton_final_response")
        request_id, final = response.id, flag is None or flag.bool_param
        if envelope.error_message and not request_id and not self._unmatched and "" not in self._open:
            request_id = next(iter(self._open), "")  # Some errors carry no id.
        if not final and len(self._open.get(request_id, ())) > 1:
            self._give_up_matching(request_id, at_ns)
        if (inference := self._open_ended.pop(request_id, None) or self._take(request_id)) is None:
            return
        inference.received_bytes, inference.reply_ns = inference.received_bytes + body.size, self._response_ns
        if envelope.error_message:
            inference.failure = inference.failure or Failure(REFUSED, envelope.error_message)
        if final:
            self._calls.enter(inference, Phase.MOVING, self._response_ns)
        elif inference.request and not inference.request.parameters.get("triton_enable_empty_final_response"):
            self._calls.enter(inference, None, at_ns)
            inference.open_ended = True
        if response.outputs or not final:
            self._calls.listener.responded(inference, at_ns)
            inference.responses += 1
            inference.first_response_ns, inference.last_response_ns = inference.first_response_ns or at_ns, at_ns
        if final:
            self._calls.end(inference, at_ns)
        elif inference.open_ended:
            self._open_ended[request_id] = inference
            self._end_silent(at_ns)
        else:
            self._open[request_id] = deque([inference])
            self._waiting += 1

    def _take(self, request_id: str) -> Inference | None:
        if (waiting := self._open.get(request_id)) is None:
            return None
        self._waiting -= 1
        if len(waiting) == 1:
            del self._open[request_id]
        return waiting.popleft()

    def _end_silent(self, at_ns: int) -> None:
        while True:  # The request that has just had a response is the last, and ends the loop.
            request_id, oldest = next(iter(self._open_ended.items()))
            if at_ns - oldest.last_response_ns < _SILENT_NS and len(self._open_ended) < _MOST_ON_A_STREAM:
                return
            self._calls.listener.ended(self._open_ended.pop(request_id), oldest.last_response_ns)

    def _close(self, end: Callable[[Inference], None]) -> None:
        for inference in self._open_ended.values():
            self._calls.listener.ended(inference, inference.last_response_ns)
        for waiting in self._open.values():
            for inference in waiting:
                end(inference)
        self._open, self._open_ended, self._waiting = {}, {}, 0

    def _end(self, end: Callable[[Inference], None]) -> None:
        self._close(end)
        if body := self._responses.drop():
            body.take()
        if self._sending:
            if body := self._requests.drop():
                self._sending.request = _grpc_request(body, self._requests.compressed)
            end(self._sending)

    def request_ended(self, at_ns: int) -> None: ...

    def reply_began(self, status: int, headers: Headers, at_ns: int) -> None:
        self._status = status

    def reply_ended(self, trailers: Headers, at_ns: int) -> None:
        early = Failure(REFUSED, "the server ended the stream before it answered")
        self.broken(_grpc_failure(self._status, trailers) or early, at_ns)

    def broken(self, failure: Failure | None, at_ns: int) -> None:
        self._end(lambda inference: self._calls.break_off(inference, failure, at_ns))

    def lost(self, at_ns: int) -> None:
        self._end(lambda inference: self._calls.lose(inference, _CONNECTION_LOST, at_ns))


_NO_ID = "a decoupled model's responses can be told apart only if each request has an id of its own"


class _JsonRegion(msgspec.Struct):
    key: str = ""
    offset: int = 0
    byte_size: int = 0


class _ControlCall:
    """Any call that is no inference. It ends at the start of its reply, since some, such as a health watch, go on."""

    def __init__(self, calls: Calls, path: str, at_ns: int) -> None:
        self._calls, self._began_ns = calls, at_ns
        self._http, self._grpc = _REGION.search(path), _GRPC_REGION.search(path)
        self._kind = next((kind for kind, pattern in _CONTROL_KINDS.items() if pattern.search(path)), "other")
        if named := self._http or self._grpc:
            self._kind = named.groups()[-1].lower()
        self._request, self._status, self._open = b"", 0, True
        calls.listener.shift(None, Phase.CONTROL, at_ns)

    def request_data(self, data: bytes, at_ns: int) -> None:
        self._request += data[: max(0, HEAD_BYTES - len(self._request))]

    def request_ended(self, at_ns: int) -> None: ...

    def reply_began(self, status: int, headers: Headers, at_ns: int) -> None:
        self._status = status
        if self._kind == "other":
            self.lost(at_ns)

    def reply_data(self, data: bytes, at_ns: int) -> None: ...

    def reply_ended(self, trailers: Headers, at_ns: int) -> None:
        self.lost(at_ns)
        if self._status == 200 and trailers.get(b"grpc-status", b"0") == b"0" and (self._http or self._grpc):
            regions = self._calls.regions
            with suppress(ValueError, DecodeError):
                (regions.add if self._kind == "register" else regions.remove)(self._region())

    def _region(self) -> Registration:
        if self._http:
            said = msgspec.json.decode(self._request if self._kind == "register" else b"{}", type=_JsonRegion)
            return Registration(self._http[1], unquote(self._http[2] or ""), said.key, said.offset, said.byte_size)
        assert self._grpc is not None
        message = getattr(service_pb2, f"{self._grpc[0][1:]}Request").FromString(self._request[5:])
        if self._grpc.groups() != ("System", "Register"):
            return Registration(self._grpc[1].lower(), message.name)
        return Registration("system", message.name, message.key, message.offset, message.byte_size)

    def broken(self, failure: Failure | None, at_ns: int) -> None:
        self.lost(at_ns)

    def lost(self, at_ns: int) -> None:
        if self._open:
            self._open = False
            self._calls.listener.shift(Phase.CONTROL, None, at_ns)
            self._calls.listener.controlled(self._kind, at_ns - self._began_ns)
