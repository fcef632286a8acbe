"""Language models behind an OpenAI-compatible endpoint. docs/language-models.md says what counts as a token."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

import msgspec

from loadgen.errors import BAD_REPLY, REFUSED, Failure
from loadgen.inputs.prompts import PLACEHOLDER, build_prompts, prompt_field, random_prompt, text_tensor
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.workload import Tensor, Workload
from loadgen.plan import Plan
from loadgen.targets.base import Job, Reply, SequenceStep
from loadgen.targets.heads import http_head
from loadgen.targets.kserve.http import ResendingSlot, SlottedSender
from loadgen.targets.kserve.http_messages import refusal
from loadgen.wire.events import Events
from loadgen.wire.framing import Buffer, ProtocolError
from loadgen.wire.http1 import Head

MAX_STREAM_BYTES, MAX_STREAM_CHUNKS = 256 << 20, 1_000_000
_SHOWN = 300  # Characters of a reply that makes no sense.
_HINTS = {401: "Give a valid key with --api-key-env NAME.", 404: "Check -u, --endpoint and -m."}
_STRICT_HINT = '--output-tokens adds "ignore_eos". For this server, put "max_tokens" in --input-data instead.'


def describe(plan: Plan) -> tuple[Signature, Workload]:
    workload, streamed = build_prompts(plan)
    inputs, outputs = (TensorSpec("payload", "BYTES", (1,)),), (TensorSpec("response", "BYTES", (1,)),)
    signature = Signature(plan.model, inputs, outputs, None, sequences=plan.service.sessions, decoupled=streamed)
    return signature, workload


class _Message(msgspec.Struct):
    """Each field is something that the model wrote, so a role is not among them."""

    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None


class _Choice(msgspec.Struct):
    index: int | None = None
    delta: _Message | None = None
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    completion_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None


class _Document(msgspec.Struct):
    """A whole reply, or one chunk of a stream."""

    object: Any = None
    choices: list[_Choice] | None = None
    data: list[msgspec.Raw] | None = None  # Embeddings, whose numbers are skipped.
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Document).decode


class _ReplyError(ProtocolError):
    """Ends a request whose status was 200, and its connection too if the body is still arriving."""

    def __init__(self, cause: str, problem: str, evidence: bytes = b"") -> None:
        self.cause, self.problem, self.evidence = cause, problem, evidence


def _words(body: bytes) -> str:
    """An error's message, wherever this server puts it."""
    with suppress(ValueError, RecursionError):
        found = msgspec.json.decode(body)
        for key in ("error", "detail", "message"):
            if isinstance(found, dict) and found.get(key):
                found = found[key]
        if isinstance(found, str):
            return found
    return body.decode(errors="replace")


class _Answer:
    """What the reply to one request has said so far. Its methods raise ProtocolError."""

    def __init__(self, remembers: bool) -> None:
        self.text: list[str] | None = [] if remembers else None
        self._usage = _Usage()
        self._chunks = self._size = 0
        self._begun = self._finished = False
        self._events, self._start = Events(), b""

    def whole(self, body: bytes, embeds: bool) -> None:
        document = self._read(body)
        messages = (choice.message is not None or choice.text is not None for choice in document.choices or ())
        if not (document.data if embeds else any(messages)):
            raise _ReplyError(BAD_REPLY, f"the reply holds no {'embedding' if embeds else 'completion'}", body)
        self._note(document)

    def chunks(self, piece: Buffer) -> list[bytes]:
        """Those with content that this piece of a stream completes."""
        if not self._begun and self._size < 4 * _SHOWN:
            self._start += piece[: 4 * _SHOWN]
        self._size += len(piece)
        found = []
        for name, data in self._events.feed(piece):
            if name == b"error":
                raise _ReplyError(REFUSED, "the server reported an error", data)
            if data.strip() == b"[DONE]":
                self._finished = True
            elif data and name != b"ping" and self._note(self._read(data)):
                found.append(data)
        self._chunks += len(found)
        if self._size > MAX_STREAM_BYTES or self._chunks > MAX_STREAM_CHUNKS:
            raise ProtocolError(f"a stream of more than {MAX_STREAM_BYTES} bytes or {MAX_STREAM_CHUNKS} chunks")
        return found

    def end_stream(self) -> None:
        if not self._begun:
            raise _ReplyError(BAD_REPLY, "the reply is not a stream of completions", self._start)
        if not self._finished:
            problem = f"the stream stopped after {self._chunks:,} chunks, with no finish_reason and no [DONE]"
            raise _ReplyError(BAD_REPLY, problem)

    def _read(self, text: bytes) -> _Document:
        try:
            document = _decode(text)
        except (ValueError, RecursionError) as error:
            raise _ReplyError(BAD_REPLY, f"the reply cannot be read ({error})", text) from None
        if document.error or document.object == "error":
            raise _ReplyError(REFUSED, "the server reported an error", text)
        return document

    def _note(self, document: _Document) -> bool:
        """Whether it has content."""
        self._usage = document.usage or self._usage
        content = False
        for choice in document.choices or ():
            if choice.finish_reason in ("error", "abort"):
                raise _ReplyError(REFUSED, f"the server gave up, with the finish_reason {choice.finish_reason!r}")
            self._begun = True
            self._finished |= bool(choice.finish_reason)
            message = choice.delta or choice.message or _Message(choice.text)
            content |= any(msgspec.structs.astuple(message))
            if self.text is not None and not choice.index and message.content and isinstance(message.content, str):
                self.text.append(message.content)
        return content

    def tokens(self) -> tuple[int | None, int]:
        """Of the prompt and the output. A count of 0 beside chunks with content is a server that does not count."""
        prompt, output = self._usage.prompt_tokens, self._usage.completion_tokens
        if not output and (self._chunks or (self._begun and output is None)):
            return None, self._chunks
        return prompt, output or 0


def _tensors(response: bytes, payload: bytes) -> list[Tensor]:
    return [text_tensor("response", response), *([text_tensor("payload", payload)] if payload else [])]


class _OpenAiSlot(ResendingSlot):
    _sender: "OpenAiSender"

    def __init__(self, sender: "OpenAiSender", number: int) -> None:
        super().__init__(sender, number)
        self.on_piece = self._on_piece if sender.job.decoupled else None
        self.history = b""  # The chat's messages so far, each with a comma after it.
        self._error: _ReplyError | None = None

    def ask(self, head: bytes, body: bytes, turn: bytes | None) -> None:
        """`turn` holds the messages that join the history if they are answered."""
        self._answer, self._turn, self._keep = _Answer(turn is not None), turn, self._sender.reading
        self._payload = body if self._keep and self._sender.rewrites else b""
        self.write((head, body), len(head) + len(body), keep=True)

    def _reply(self, response: bytes) -> Reply | None:
        """The first also holds the body as it was sent, where that is not the workload's."""
        if not self._keep:
            return None
        payload, self._payload = self._payload, b""
        connection = self._sender.job.plan.connection
        if connection.headers:
            response = connection.hide(response.decode(errors="replace")).encode()
        return partial(_tensors, response, payload)

    def _on_piece(self, piece: Buffer, at_ns: int) -> None:
        try:
            chunks = self._answer.chunks(piece)
        except _ReplyError as error:
            self._error = error
            raise
        for chunk in chunks:
            self._sender.sink.response(self._number, at_ns, self._reply(b"data: %b\n\n" % chunk))

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        self._wire.recv_ns += at_ns - first_ns
        sender, answer = self._sender, self._answer
        if head.status != 200:
            words = refusal(head.status, _words(body), sender.url)
            hint = _STRICT_HINT if "ignore_eos" in words and sender.forces_length else _HINTS.get(head.status)
            self.on_failure(Failure(f"http_{head.status}", f"{words.rstrip('.')}. {hint}" if hint else words), at_ns)
            return
        try:
            if sender.job.decoupled:
                self._on_piece(b"\n\n", at_ns)  # The last event may lack its blank line.
                answer.end_stream()
            else:
                answer.whole(body, sender.embeds)
        except ProtocolError as error:
            self._error = error if isinstance(error, _ReplyError) else None
            self.on_failure(Failure(BAD_REPLY, f"the server sent {error}"), at_ns)
            return
        if self._turn is not None:
            said = msgspec.json.encode({"role": "assistant", "content": "".join(answer.text or ())})
            self.history += b"%b,%b," % (self._turn, said)
        sender.sink.tokens(self._number, *answer.tokens())
        sender.sink.done(self._number, at_ns, None if sender.job.decoupled else self._reply(body))

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        error, self._error = self._error, None
        if error is not None:
            text = _words(error.evidence) if error.cause == REFUSED else error.evidence.decode(errors="replace")
            words = " ".join(self._sender.job.plan.connection.hide(text[: 10 * _SHOWN]).split())[:_SHOWN]
            failure = Failure(error.cause, f"{error.problem}: {words}" if words else error.problem)
        super().on_failure(failure, at_ns)


class OpenAiSender(SlottedSender[_OpenAiSlot]):
    def __init__(self, job: Job) -> None:
        service, prefix = job.plan.service, job.endpoint.prefix
        if service.path.startswith("v1/"):
            prefix = prefix.removesuffix("/v1")  # Providers give their address with it.
        path = f"{prefix}/{quote(service.path, safe='/?=&%:@')}"
        super().__init__(job, path, partial(_OpenAiSlot, self))
        self._head = http_head(job.plan.connection, job.endpoint, path, binary=False)
        self._generated_tokens = 0 if job.plan.data.files else service.prompt_tokens
        self._bodies = [request.inputs[0].data[4:] for request in job.requests]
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
        state.ask(b"%bcontent-length: %d\r\n\r\n" % (self._head, len(body)), body, turn)

    def _filled(self, text: bytes) -> bytes:
        if not self._generated_tokens:
            return text
        before, _, after = text.rpartition(PLACEHOLDER.encode())
        return b"".join((before, random_prompt(self._generated_tokens), after))


def _turn(body: bytes) -> tuple[bytes, bytes]:
    """A chat's body up to its messages, which come last, and those without their brackets."""
    messages = bytes(msgspec.json.decode(body, type=dict[str, msgspec.Raw])["messages"])
    return body[: -len(messages)], messages[1:-1]
