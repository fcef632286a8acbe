"""What a caller does for one request, blocking or not: with copies, or in a slice that it has borrowed."""

from collections.abc import Mapping, Sequence
from time import monotonic
from types import MappingProxyType
from typing import Any, Self

from loadgen.client.forms import Form
from loadgen.client.messages import check_parameters
from loadgen.client.session import Model, Session
from loadgen.client.settings import check_timeout
from loadgen.client.slices import Slice
from loadgen.client.slots import CLOSED, Outcome, Slot
from loadgen.client.waiting import complete
from loadgen.errors import Failure, LoadgenError
from loadgen.plan import Parameter

Arrays = dict[str, Any]
Parameters = Mapping[str, Parameter] | None


class _TimedOutError(LoadgenError, TimeoutError):
    """Either name catches it."""


class Call:
    """One request's way from its caller's arrays to the reply's."""

    def __init__(self, session: Session, blocking: bool, timeout: float | None) -> None:
        self._session, self._blocking = session, blocking
        self._timeout = session.settings.connection.timeout_s if timeout is None else check_timeout(timeout)
        self._deadline = monotonic() + self._timeout

    def _timed_out(self, what: str) -> _TimedOutError:
        return _TimedOutError(f"{what} within {self._timeout:g} s. timeout= sets the wait.")

    async def open(self) -> Model:
        session = self._session
        if session.model is not None and not session.closed:
            return session.model
        try:
            return await session.open(self._blocking, self._deadline)
        except TimeoutError:
            raise self._timed_out(f"{session.settings.endpoint} did not describe the model") from None

    async def take(self) -> Slot:
        try:
            return await self._session.pool.take(self._blocking, self._deadline)
        except TimeoutError:
            most = self._session.settings.max_in_flight
            raise self._timed_out(f"none of the {most} requests in flight (max_in_flight) made room") from None

    async def fit(self, slot: Slot, form: Form) -> Slice | None:
        """The slot's slice, made anew if it will not do."""
        if form.size and (slot.slice is None or slot.slice.spoiled or slot.slice.size < form.size):
            try:
                await self._session.resize(slot, form.size, self._blocking, self._deadline)
            except TimeoutError:
                raise self._timed_out(f"{self._session.settings.endpoint} did not register a region") from None
        return slot.slice

    async def infer(self, inputs: Mapping[str, Any], parameters: Parameters) -> Arrays:
        model = await self.open()
        form, values = model.forms.of_arrays(inputs)
        slot = await self.take()
        try:
            return await self.send(model, slot, form, values, parameters, None)
        finally:
            self._session.pool.give(slot)

    async def send(
        self, model: Model, slot: Slot, form: Form, values: Sequence[Any], parameters: Parameters, lent: Slice | None
    ) -> Arrays:
        """With `lent`, the values lie in that slice, and the outputs are views."""
        checked = check_parameters(parameters) if parameters else {}
        # Copies, since a request that ends early may leave its bytes with the connection.
        data = [_bytes(value) for part, value in zip(form.inputs, values, strict=True) if part.offset is None]
        for last in (False, True):
            memory = await self.fit(slot, form) if form.size else None
            if memory is not None and memory is not lent:
                memory.write(form.inputs, values)
            parts = model.messages.frame(form, memory.name if memory else "", data, checked)
            outcome = await self._exchange(slot, parts)
            if not isinstance(outcome, Failure):
                break
            # A server that has restarted does not know the region. It ran nothing, so the request can go again.
            if last or memory is None or memory.name not in outcome.message or "find" not in outcome.message:
                raise LoadgenError(self._session.settings.connection.hide(outcome.message))
            memory.spoiled = True
        assert not isinstance(outcome, Failure)
        try:
            return model.replies.read(outcome, form, memory, copy=lent is None)
        except ValueError as error:
            raise self._session.settings.error(f"the server's reply cannot be read: {error}") from None

    async def _exchange(self, slot: Slot, parts: Sequence[bytes]) -> Outcome:
        session = self._session
        slot.busy = True  # First, so that a close either waits for this request or is seen here.
        if session.closed:
            slot.end(CLOSED)
            return CLOSED
        try:
            if self._blocking:
                return session.sockets.exchange(slot, parts, self._deadline)
            return await session.loops.exchange(slot, parts, self._deadline)
        except TimeoutError:
            raise self._timed_out(f"model '{session.settings.model}' did not answer") from None


def _bytes(value: Any) -> bytes:
    return value if type(value) is bytes else value.tobytes()


class Loan:
    """A slice of shared memory, lent for a `with` or `async with` block, to one thread or task."""

    inputs: Mapping[str, Any]
    """Arrays by name, to be written in place. They start with whatever the slice held before."""

    def __init__(self, owner: object, session: Session, shapes: Mapping[str, Sequence[int]]) -> None:
        self._owner = owner  # A client that nothing refers to closes.
        self._session, self._shapes = session, shapes
        self._held: tuple[Model, Slot, Form, Slice] | None = None
        self._inferring = False
        self.inputs = MappingProxyType({})

    def infer(self, *, parameters: Parameters = None, timeout: float | None = None) -> Arrays:
        """Sends `inputs` as they stand. The outputs are views, valid until the next call or the end of the block."""
        return complete(self._infer(Call(self._session, True, timeout), parameters))

    async def infer_async(self, *, parameters: Parameters = None, timeout: float | None = None) -> Arrays:
        """`infer`, for asyncio."""
        return await self._infer(Call(self._session, False, timeout), parameters)

    async def _infer(self, call: Call, parameters: Parameters) -> Arrays:
        if self._held is None:
            raise LoadgenError("a slice is lent only inside its block: `with client.borrow() as loan:`")
        model, slot, form, lent = self._held
        await call.open()  # It never waits here, but refuses a client that is closed.
        if self._inferring or (slot.pending is not None and not slot.pending.done()):
            raise LoadgenError("this slice's last request is still unanswered. Leave the block, and borrow another.")
        self._inferring = True
        try:
            lent.settle()
            return await call.send(model, slot, form, list(self.inputs.values()), parameters, lent)
        finally:
            self._inferring = False
            if self._held is None:  # The block was left meanwhile.
                self._session.pool.give(slot)

    async def _enter(self, blocking: bool) -> Self:
        if self._held is not None or self._inferring:
            raise LoadgenError("this slice is already lent. Call borrow() for each block.")
        call = Call(self._session, blocking, None)
        model = await call.open()
        form = model.forms.of_shapes(self._shapes)
        slot = await call.take()
        try:
            if (lent := await call.fit(slot, form)) is None:
                raise LoadgenError("this request has no tensor that can lie in shared memory. Use infer().")
            views = {part.name: lent.view(part.offset or 0, part.datatype, part.shape) for part in form.inputs}
        except BaseException:
            self._session.pool.give(slot)
            raise
        self._held, self.inputs = (model, slot, form, lent), MappingProxyType(views)
        return self

    def __enter__(self) -> Self:
        return complete(self._enter(True))

    async def __aenter__(self) -> Self:
        return await self._enter(False)

    def __exit__(self, *_: object) -> None:
        if self._held is not None:
            (_model, slot, _form, lent), self._held, self.inputs = self._held, None, MappingProxyType({})
            try:
                lent.settle()
            finally:
                if not self._inferring:
                    self._session.pool.give(slot)

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()
