"""The target and the sender for a language model behind an OpenAI-compatible endpoint."""

from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from loadgen.errors import BAD_REPLY, REFUSED, Failure
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.workload import Tensor
from loadgen.targets.base import Description, Job, Reply, Sender, SequenceStep, Target
from loadgen.targets.connection import http_head, refusal
from loadgen.targets.openai.prompts import PLACEHOLDER, build_prompts, prompt_field, random_prompt, text_tensor
from loadgen.targets.openai.replies import EVIDENCE_BYTES, ReplyError, ReplyReader, error_message
from loadgen.targets.senders import HttpSender, KeepAliveSlot, KeepAliveTrial
from loadgen.wire.framing import Buffer, ProtocolError
from loadgen.wire.http1 import Head

_SHOWN = 300  # How many characters of a broken reply an error message quotes.
_HINTS = {401: "Give a valid key with --api-key-env NAME.", 404: "Check -u, --endpoint and -m."}
_STRICT_HINT = '--output-tokens adds "ignore_eos". For this server, put "max_tokens" in --input-data instead.'


class OpenAiTarget(Target):
    async def describe(self) -> Description:
        """The API has no call that describes a model, so the plan and its prompts say all."""
        plan = self.plan
        workload, streamed = build_prompts(plan)
        inputs, outputs = (TensorSpec("payload", "BYTES", (1,)),), (TensorSpec("response", "BYTES", (1,)),)
        signature = Signature(plan.model, inputs, outputs, None, sequences=plan.service.sessions, decoupled=streamed)
        return Description(signature, workload)

    @staticmethod
    def make_sender(job: Job) -> Sender:
        return OpenAiSender(job)


def _tensors(response: bytes, payload: bytes) -> list[Tensor]:
    return [text_tensor("response", response), *([text_tensor("payload", payload)] if payload else [])]


class _OpenAiSlot(KeepAliveSlot):
    _sender: "OpenAiSender"

    def __init__(self, sender: "OpenAiSender", number: int) -> None:
        super().__init__(sender, number, sender.trial)
        self.on_piece = self._on_piece if sender.job.decoupled else None
        self.history = b""  # The chat's messages so far, each with a comma after it.
        self._error: ReplyError | None = None

    def ask(self, head: bytes, body: bytes, asked: int | None, turn: bytes | None) -> None:
        """Sends a request. In a chat, `turn` holds the messages that join the history if they are answered."""
        self._answer, self._turn, self._keep = ReplyReader(asked, turn is not None), turn, self._sender.reading
        self._unreported = bytearray()  # Chunks of the choices that are not timed, which join the next response.
        self._payload = body if self._keep and self._sender.rewrites else b""
        self.write((head, body), len(head) + len(body), keep=True)

    def _reply(self, response: bytes) -> Reply | None:
        """A response to keep. A request's first also holds the body that was sent, if the sender rewrote it."""
        if not self._keep:
            return None
        payload, self._payload = self._payload, b""
        return partial(_tensors, response, payload)

    def _on_piece(self, piece: Buffer, at_ns: int) -> None:
        try:
            chunks = self._answer.feed(piece, at_ns)
        except ReplyError as error:
            self._error = error
            raise
        for chunk, timed in chunks:
            reply = None
            if self._keep:
                self._unreported += b"data: %b\n\n" % chunk
                if timed:
                    reply, self._unreported = self._reply(bytes(self._unreported)), bytearray()
            if timed:
                self._sender.sink.response(self._number, at_ns, reply)

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        self._pool.recv_ns += at_ns - first_ns
        sender, answer = self._sender, self._answer
        if head.status != 200:
            words = refusal(head.status, error_message(body), sender.url)
            hint = _STRICT_HINT if "ignore_eos" in words and sender.forces_length else _HINTS.get(head.status)
            self.on_failure(Failure(f"http_{head.status}", f"{words.rstrip('.')}. {hint}" if hint else words), at_ns)
            return
        try:
            if sender.job.decoupled:
                self._on_piece(b"\n\n", at_ns)  # The last event may lack its blank line.
                usage, body = answer.end_stream(), bytes(self._unreported)
            else:
                usage = answer.read_whole(body, sender.embeds, at_ns)
        except ProtocolError as error:
            self._error = error if isinstance(error, ReplyError) else None
            self.on_failure(Failure(BAD_REPLY, f"the server sent {error}"), at_ns)
            return
        if self._turn is not None:
            said = msgspec.json.encode({"role": "assistant", "content": "".join(answer.text or ())})
            self.history += b"%b,%b," % (self._turn, said)
        sender.sink.tokens(self._number, usage)
        sender.sink.done(self._number, at_ns, self._reply(body) if body else None)

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        error, self._error = self._error, None
        if error is not None:
            text = error_message(error.evidence) if error.cause == REFUSED else error.evidence.decode(errors="replace")
            words = " ".join(self._sender.job.plan.hide(text[:EVIDENCE_BYTES]).split())[:_SHOWN]
            failure = Failure(error.cause, f"{error.problem}: {words}" if words else error.problem)
        super().on_failure(failure, at_ns)


class OpenAiSender(HttpSender[_OpenAiSlot]):
    def __init__(self, job: Job) -> None:
        service, prefix = job.plan.service, job.endpoint.prefix
        if service.path.startswith("v1/"):
            prefix = prefix.removesuffix("/v1")  # Providers give their address with it.
        path = f"{prefix}/{quote(service.path, safe='/?=&%:@')}"
        super().__init__(job, path, partial(_OpenAiSlot, self))
        self.trial = KeepAliveTrial(self.pool)
        self._head = http_head(job.plan.connection, job.endpoint, path, binary=False)
        self._generated_tokens = 0 if job.plan.data.files else service.prompt_tokens
        self._bodies = [request.inputs[0].data[4:] for request in job.requests]
        self._asked = [_asked_tokens(body) for body in self._bodies]
        self._turns = [_turn(body) for body in self._bodies] if service.sessions else []
        self.embeds = prompt_field(service) == "input"
        self.rewrites = bool(self._generated_tokens or service.sessions)
        self.forces_length = service.output_tokens is not None

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        state, body, turn = self._slots[slot], self._bodies[request], None
        if step is None:
            body = self._filled(body)
        else:
            if step.start:
                state.history = b""
            opening, messages = self._turns[request]
            turn = self._filled(messages)
            body = b"".join((opening, state.history, turn, b"]}"))
        state.ask(b"%bcontent-length: %d\r\n\r\n" % (self._head, len(body)), body, self._asked[request], turn)

    def _filled(self, text: bytes) -> bytes:
        if not self._generated_tokens:
            return text
        before, _, after = text.rpartition(PLACEHOLDER.encode())
        return b"".join((before, random_prompt(self._generated_tokens), after))


class _Limits(msgspec.Struct):
    max_completion_tokens: Any = None
    max_tokens: Any = None
    n: Any = None


def _asked_tokens(body: bytes) -> int | None:
    """The most output tokens that a request's body allows, over all its choices."""
    limits = msgspec.json.decode(body, type=_Limits)
    each, choices = limits.max_completion_tokens or limits.max_tokens, limits.n or 1
    return each * choices if type(each) is type(choices) is int and min(each, choices) > 0 else None


def _turn(body: bytes) -> tuple[bytes, bytes]:
    """Splits a chat's body, whose messages come last, into what precedes them and the messages without brackets."""
    messages = bytes(msgspec.json.decode(body, type=dict[str, msgspec.Raw])["messages"])
    return body[: -len(messages)], messages[1:-1]
