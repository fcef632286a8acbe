"""Our own HTTP sender: one keep-alive connection for each slot."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic_ns

from loadgen.errors import Failure
from loadgen.targets.http_messages import Messages, decode, refusal
from loadgen.targets.sending import Job, SequenceStep, Sink
from loadgen.targets.wired import WiredSender
from loadgen.wire.framing import Buffer
from loadgen.wire.http1 import Head, Http1
from loadgen.wire.link import DialError, Link

_DIALS_AT_ONCE = 64  # Far below any listen backlog.


class _Slot:
    def __init__(self, sender: "HttpSender", number: int) -> None:
        self._sender, self._number, self._wire = sender, number, sender.wire
        self.outputs = sender.messages.outputs(number)
        self.link: Link[Http1] | None = None
        self.dialing: asyncio.Task[None] | None = None
        self.request = -1  # The one whose frame can be sent again as it is.
        self.parts: Sequence[Buffer] = ()
        self.size = 0
        self.keep = False

    async def connect(self) -> Link[Http1]:
        if self.link is None or self.link.framing.spent:
            self.link = await self._wire.dial(Http1(self))
        return self.link

    async def connect_and_send(self) -> None:
        try:
            link = await self.connect()
        except DialError as error:
            self.on_failure(error.failure, monotonic_ns())
        else:
            link.framing.request(self.parts, self.size, self.keep)
            self._wire.unflushed.add(link)
        self._wire.flush()

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        self._wire.recv_ns += at_ns - first_ns
        if head.status != 200:
            words = refusal(head.status, body.decode(errors="replace"), self._sender.url)
            self.on_failure(Failure(f"http_{head.status}", words), at_ns)
        elif self.keep:
            reply = partial(decode, body, head.headers.get(b"inference-header-content-length"))
            self._sender.sink.done(self._number, at_ns, reply)
        else:
            self._sender.sink.done(self._number, at_ns, None)

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        self._sender.sink.done(self._number, at_ns, failure)


class HttpSender(WiredSender):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.messages = Messages(job)
        self.url = f"{'https' if job.endpoint.secure else 'http'}://{job.endpoint.authority}{self.messages.path}"
        self._slots: list[_Slot] = []

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        self.sink = sink
        self._slots += [_Slot(self, number) for number in range(len(self._slots), slots)]
        try:
            for first in range(0, busy, _DIALS_AT_ONCE):
                await asyncio.gather(
                    *(slot.connect() for slot in self._slots[first : min(busy, first + _DIALS_AT_ONCE)])
                )
        except DialError as error:
            return error.failure
        return None

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        state = self._slots[slot]
        if state.request != request:
            state.parts, state.size = self.messages.frame(request, state.outputs, step)
            state.request = request if step is None and not self.messages.varies else -1
        state.keep = keep = self.reading
        link = state.link
        if link is None or link.framing.spent:
            state.dialing = self.wire.in_background(state.connect_and_send())
        else:
            link.framing.request(state.parts, state.size, keep)
            self.wire.unflushed.add(link)

    def cancel(self, slot: int) -> None:
        state = self._slots[slot]
        if state.dialing is not None:
            state.dialing.cancel()
        if state.link is not None:
            state.link.framing.abandon()
            state.link.close()
