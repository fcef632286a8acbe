"""Our own gRPC senders: one call for each request, or one stream for each slot."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelStreamInferResponse

from loadgen.errors import BAD_REPLY, CONNECTION, REFUSED, Failure
from loadgen.targets.base import Job, SequenceStep, Sink
from loadgen.targets.heads import grpc_head
from loadgen.targets.kserve.grpc_messages import (
    ID_FIELD,
    RESPONSE,
    Messages,
    decode,
    decode_streamed,
    without_cut_field,
)
from loadgen.targets.wired import WiredSender
from loadgen.wire.channel import Call, Channel
from loadgen.wire.framing import MAX_KEPT_BYTES, SMALL_BYTES, Buffer
from loadgen.wire.http2 import Http2
from loadgen.wire.link import DialError, Link

C = TypeVar("C", bound=Call)

_CLOSING_S = 1.0
_HEAD_BYTES = 64 << 10  # Of a streamed reply that nobody reads: its id and flags come before its tensors.


class _GrpcSender(WiredSender, Generic[C]):
    method: str

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        plan = job.plan
        headers = grpc_head(plan.connection, job.endpoint, self.method, plan.transport.compression)
        self.channel = Channel(self.wire, headers, plan.transport.connections)
        self.messages = Messages(job)
        self.calls: list[C] = []

    def new_call(self, slot: int) -> C:
        raise NotImplementedError

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        self.sink = sink
        self.calls += [self.new_call(slot) for slot in range(len(self.calls), slots)]
        try:
            await self.channel.reserve(sum(call.link is None for call in self.calls[:busy]))
        except DialError as error:
            return error.failure
        return None

    def cancel(self, slot: int) -> None:
        self.calls[slot].cancel()


class _Unary(Call):
    def __init__(self, sender: "UnarySender", slot: int) -> None:
        super().__init__(sender.channel)
        self._sender, self._slot = sender, slot
        self.outputs = sender.messages.outputs(slot)
        self.request = -1  # The one whose frame can be sent again as it is.
        self.parts: Sequence[Buffer] = ()
        self.size = 0
        self.small = b""  # All of that frame, if it is small.
        self.reply: bytes | None = None
        self.last_link: Link[Http2] | None = None  # Where the usual reply has just come.

    def on_usual(self, at_ns: int) -> None:
        self.last_link, self.link = self.link, None
        self._sender.sink.done(self._slot, at_ns, None)

    def on_message(self, message: bytes, at_ns: int) -> None:
        self.reply = message
        self.wire.recv_ns += at_ns - self.first_ns

    def on_status(self, failure: Failure | None, at_ns: int) -> None:
        reply, self.reply, self.link = self.reply, None, None
        if failure is not None or reply is None:
            self._sender.sink.done(self._slot, at_ns, failure or Failure(BAD_REPLY, "the call ended with no reply"))
        else:
            self._sender.sink.done(self._slot, at_ns, partial(decode, reply) if self.keep else None)


class UnarySender(_GrpcSender[_Unary]):
    method = "ModelInfer"

    def new_call(self, slot: int) -> _Unary:
        return _Unary(self, slot)

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        call = self.calls[slot]
        link, call.last_link = call.last_link, None
        if call.request != request:
            call.parts, call.size = self.messages.frame(request, call.outputs, step)
            call.small = b"".join(call.parts) if call.size <= SMALL_BYTES else b""
            call.request = request if step is None and not self.messages.varies else -1
        elif link is not None and call.small and not self.reading and link.framing.request(call, call.small):
            call.link, call.refusals = link, 0  # The usual reply left nothing else to reset.
            self.wire.unflushed.add(link)
            return
        call.keep, call.takes_usual, call.reply = self.reading, not self.reading, None
        call.start(call.parts, call.size, True)


class _Stream(Call):
    """Carries one request at a time. Its id tells its replies from the stragglers of the request before."""

    def __init__(self, sender: "StreamSender", slot: int) -> None:
        super().__init__(sender.channel)
        self._sender, self._slot = sender, slot
        self.outputs = sender.messages.outputs(slot)
        self.keep = True
        self.reading = False
        self.plain = False  # Any response with the request's id ends it, and need not be read.
        self.request_id = b""  # As a field of a message. Empty while idle.
        self.request = -1  # The one whose frame lacks only an id.
        self.before_id = b""
        self.failure: Failure | None = None

    def on_message(self, message: bytes, at_ns: int) -> None:
        if not self.request_id:
            return
        self.wire.recv_ns += at_ns - self.first_ns
        if self.plain and message[:1] == RESPONSE and self.request_id in message:  # An error would come first.
            self.request_id = b""
            self._sender.sink.done(self._slot, at_ns, None)
            return
        try:
            cut = len(message) == self.keep_bytes
            envelope = ModelStreamInferResponse.FromString(without_cut_field(message) if cut else message)
        except DecodeError:
            self.cancel()
            self._end(Failure(BAD_REPLY, "the server sent something other than a ModelStreamInferResponse"), at_ns)
            return
        response = envelope.infer_response
        if response.id and response.id.encode() != self.request_id[2:]:
            return
        flag = response.parameters.get("triton_final_response")
        reply = partial(decode_streamed, message) if self.reading else None
        sender = self._sender
        if envelope.error_message:
            self.failure = self.failure or Failure(REFUSED, envelope.error_message)
            if flag is None or flag.bool_param or not sender.decoupled:
                self._end(self.failure, at_ns)
        elif not sender.decoupled:
            self.request_id = b""
            sender.sink.done(self._slot, at_ns, reply)
        else:
            final = flag is None or flag.bool_param
            if response.outputs or not final:
                sender.sink.response(self._slot, at_ns, reply)
            if final:
                self._end(self.failure, at_ns)

    def on_status(self, failure: Failure | None, at_ns: int) -> None:
        self.link = None
        if self.request_id:
            self._end(failure or Failure(CONNECTION, "the server ended the stream before it answered"), at_ns)

    def _end(self, failure: Failure | None, at_ns: int) -> None:
        self.request_id, self.failure = b"", None
        self._sender.sink.done(self._slot, at_ns, failure)


class StreamSender(_GrpcSender[_Stream]):
    """Replies on a stream keep their requests' order, so sharing one would let a slow request delay the others."""

    method = "ModelStreamInfer"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.decoupled = job.decoupled
        self._compressed = job.plan.transport.compression != "none"
        self._ids = count(job.worker + 1, job.workers)

    def new_call(self, slot: int) -> _Stream:
        return _Stream(self, slot)

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        call = self.calls[slot]
        if call.link is not None and call.link.framing.draining:
            call.finish()
            call = self.calls[slot] = self.new_call(slot)
        call.request_id = request_id = ID_FIELD % next(self._ids)
        if call.request == request and call.link is not None and call.reading == self.reading:
            message = call.before_id + request_id
            call.send(call.link, (message,), len(message))
            return
        call.reading, call.plain = self.reading, not (self.reading or self.decoupled)
        call.keep_bytes = MAX_KEPT_BYTES if self.reading else _HEAD_BYTES
        parts, size = self.messages.frame(request, call.outputs + request_id, step)
        same = step is None and size <= SMALL_BYTES and not self.messages.varies and not self._compressed
        call.request, call.before_id = (request, b"".join(parts)[: -len(request_id)]) if same else (-1, b"")
        if call.link is None:
            call.start(parts, size, False)
        else:
            call.send(call.link, parts, size)

    def cancel(self, slot: int) -> None:
        self.calls[slot].cancel()
        self.calls[slot].request_id, self.calls[slot].failure = b"", None

    async def close(self) -> None:
        """Ends the streams properly, which Triton takes better than a dropped connection."""
        for call in self.calls:
            call.finish()
        self.flush()
        deadline = asyncio.get_running_loop().time() + _CLOSING_S
        while any(call.link for call in self.calls) and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.005)
        await super().close()
