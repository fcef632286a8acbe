"""The same workload through tritonclient: a comparison for users, and an oracle for our own senders."""

import asyncio
from collections import Counter
from functools import partial
from importlib import import_module
from itertools import count
from time import monotonic_ns
from typing import Any

from loadgen.errors import REFUSED, Failure
from loadgen.inputs.tensors import from_array, to_array
from loadgen.inputs.workload import Tensor
from loadgen.targets.sdk_clients import async_client, call_headers, failure_of, grpc_options
from loadgen.targets.sending import Job, SequenceStep, Sink
from loadgen.targets.varying import Varying


def _with_array(tensor: Tensor) -> tuple[Tensor, Any]:
    return tensor, None if tensor.place else to_array(tensor)


class _Sdk:
    """Each request is built anew from numpy arrays, as an application must."""

    sink: Sink

    def __init__(self, job: Job) -> None:
        self.job = job
        self.reading = False
        self._http = job.plan.connection.protocol == "http"
        self._module = import_module(f"tritonclient.{job.plan.connection.protocol}")
        self._varying = Varying(job)
        self._inputs = [[_with_array(tensor) for tensor in request.inputs] for request in self._varying.requests]
        self._outputs: list[list[Any]] = []
        compression = job.plan.transport.compression
        self.compression = {} if compression == "none" else {"compression_algorithm": compression}

    def _form(self, tensor_format: str | None) -> dict[str, bool]:
        return {"binary_data": tensor_format != "json"} if self._http else {}

    def _input(self, tensor: Tensor, array: Any) -> Any:
        built = self._module.InferInput(tensor.name, list(tensor.shape), tensor.datatype)
        if tensor.place is None:
            built.set_data_from_numpy(array, **self._form(self.job.plan.transport.input_format))
        else:
            built.set_shared_memory(tensor.place.region, tensor.place.size, tensor.place.offset)
        return built

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        self.sink = sink
        for slot in range(len(self._outputs), slots):
            self._outputs.append([])
            for name, place in self.job.output_places(slot).items():
                output = self._module.InferRequestedOutput(name, **self._form(self.job.plan.transport.output_format))
                if place is not None:
                    output.set_shared_memory(place.region, place.size, place.offset)
                self._outputs[slot].append(output)
        return None

    def arguments(self, slot: int, request: int, step: SequenceStep | None) -> dict[str, Any]:
        plan, inputs = self.job.plan, self._inputs[request]
        if self._varying.active:
            inputs = [*inputs[:-1], _with_array(self._varying.variations[request].tensor(next(self._varying.numbers)))]
        return {
            "model_name": plan.model,
            "model_version": plan.version,
            "inputs": [self._input(*each) for each in inputs],
            "outputs": self._outputs[slot] or None,
            "parameters": plan.data.parameters or None,
            **(step.parameters if step else {}),
        }

    def decode(self, result: Any) -> list[Tensor]:
        if not self._http:
            from loadgen.targets.grpc_messages import outputs_of

            return outputs_of(result.get_response())
        described = result.get_response().get("outputs", [])
        if self.job.output_slices is not None:
            return [Tensor(each["name"], each["datatype"], tuple(each["shape"])) for each in described]
        return [from_array(each["name"], each["datatype"], result.as_numpy(each["name"])) for each in described]

    def flush(self) -> None:
        """The SDK writes by itself."""

    def tallies(self) -> Counter[str]:
        return Counter()


class SdkSender(_Sdk):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._client = async_client(job.plan.connection, job.endpoint)
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        self._tasks[slot] = asyncio.create_task(self._infer(slot, self.arguments(slot, request, step), self.reading))

    async def _infer(self, slot: int, arguments: dict[str, Any], keep: bool) -> None:
        headers = call_headers(self.job.plan.connection)
        try:
            result = await self._client.infer(**arguments, **self.compression, headers=headers)
        except Exception as error:
            self.sink.done(slot, monotonic_ns(), failure_of(error, self.job.endpoint))
        else:
            self.sink.done(slot, monotonic_ns(), partial(self.decode, result) if keep else None)

    def cancel(self, slot: int) -> None:
        self._tasks[slot].cancel()

    async def close(self) -> None:
        await self._client.close()


class SdkStreamSender(_Sdk):
    """A blocking client for each slot, since only that one can ask for the empty final response."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._loop = asyncio.get_running_loop()
        self._clients: dict[int, Any] = {}
        self._open: dict[int, tuple[str, bool]] = {}  # By slot: the request's id, and whether its replies are kept.
        self._ids = count(job.worker + 1, job.workers)

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        for slot in range(busy):
            self._client(slot)
        return await super().open(slots, busy, sink)

    def _client(self, slot: int) -> Any:
        if slot not in self._clients:
            connection = self.job.plan.connection
            client = self._module.InferenceServerClient(**grpc_options(connection, self.job.endpoint))

            def on_thread(result: Any, error: Any) -> None:
                self._loop.call_soon_threadsafe(self._receive, slot, client, monotonic_ns(), result, error)

            client.start_stream(on_thread, headers=call_headers(connection), **self.compression)
            self._clients[slot] = client
        return self._clients[slot]

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        request_id, client = str(next(self._ids)), self._client(slot)
        self._open[slot] = request_id, self.reading
        arguments = self.arguments(slot, request, step)
        try:
            client.async_stream_infer(**arguments, request_id=request_id, enable_empty_final_response=True)
        except Exception:
            lost = ConnectionError("the stream has ended")
            self._loop.call_soon(self._receive, slot, client, monotonic_ns(), None, lost)

    def _receive(self, slot: int, client: Any, at_ns: int, result: Any, error: Any) -> None:
        if self._clients.get(slot) is not client:
            return
        request = self._open.get(slot)
        if error is not None:
            failure = failure_of(error, self.job.endpoint)
            if failure.cause != REFUSED:
                self.cancel(slot)
            if request is not None:
                self._open.pop(slot, None)
                self.sink.done(slot, at_ns, failure)
            return
        response = result.get_response()
        if request is None or response.id != request[0]:
            return
        reply = partial(self.decode, result) if request[1] else None
        final = not self.job.decoupled or response.parameters["triton_final_response"].bool_param
        if self.job.decoupled and (response.outputs or not final):
            self.sink.response(slot, at_ns, reply)
        if final:
            del self._open[slot]
            self.sink.done(slot, at_ns, None if self.job.decoupled else reply)

    def cancel(self, slot: int) -> None:
        self._open.pop(slot, None)
        if (client := self._clients.pop(slot, None)) is not None:
            client.stop_stream(cancel_requests=True)
            client.close()

    async def close(self) -> None:
        for slot in list(self._clients):
            self.cancel(slot)
