"""One method of a gRPC service. A request is one call, with all the messages of a step."""

import base64
import re
from collections.abc import Iterable
from dataclasses import replace

from loadgen.errors import LoadgenError
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.tensors import join_elements
from loadgen.inputs.workload import Tensor, Workload
from loadgen.targets.base import Description, Job, Probe, Sender, Target
from loadgen.targets.dynamic_grpc.definitions import find_method
from loadgen.targets.dynamic_grpc.steps import GENERATOR, read_steps, serialize
from loadgen.targets.grpc_calls import PrebuiltSender
from loadgen.wire.grpc import framed

_OUTPUT = "response"
# How gRPC's libraries for C++ and Python, Go and Java say that there is no such method. C++ says nothing.
_NO_METHOD = re.compile(r"grpc_unimplemented$|method not found|unknown (method|service)", re.IGNORECASE)


class DynamicGrpcTarget(Target):
    async def describe(self) -> Description:
        plan, warnings = self.plan, list[str]()
        if not re.fullmatch(r"[\w.]+/\w+", plan.service.method, re.ASCII):
            raise LoadgenError(
                f"--grpc-method {plan.service.method!r} is not of the form PACKAGE.SERVICE/METHOD.\n"
                "Give one such as helloworld.Greeter/SayHello."
            )
        steps = read_steps(plan, warnings)
        # On the wire all four kinds of method are alike, so generators need no definition and no reflection.
        defined = plan.service.proto_file or any(step.key != GENERATOR for step in steps)
        method = await find_method(plan) if defined else None
        streamed = method is not None and method.server_streaming
        if plan.load.mode == "periodic" and not streamed:
            raise LoadgenError(
                "--periodic-concurrency-range counts the responses of a method that is known to stream them.\n"
                "Choose such a method, and give its definition with --proto."
            )
        requests, self._calls = [step.as_written() for step in steps], []
        for step, request in zip(steps, requests, strict=True):
            messages = await serialize(step, method, plan.connection.timeout_s, warnings.append)
            call = b"".join(part for message in messages for part in framed([message], plan.transport.compression))
            self._calls.append(replace(request, inputs=(Tensor("call", "UINT8", (len(call),), (call,)),)))
        # Only a method with a single response declares an output: a stream may rightly end with none.
        outputs = () if method is None or streamed else (TensorSpec(_OUTPUT, "BYTES", (-1,)),)
        workload = Workload(tuple(requests), (range(len(steps)),), len(steps), tuple(warnings))
        return Description(Signature(plan.model, (), outputs, decoupled=streamed), workload)

    async def prepare(self, job: Job, slots: int, probe: Probe) -> Job:
        """The workers get the bytes of each call, while an export keeps the steps as they were written."""
        return replace(job, requests=tuple(self._calls))

    def setup_error(self, messages: Iterable[str]) -> str | None:
        if message := next(filter(_NO_METHOD.match, messages), None):
            return f"the server has no method {self.plan.service.method} ({message}).\nCheck --grpc-method and -u."
        return None

    @staticmethod
    def make_sender(job: Job) -> Sender:
        calls = [request.inputs[0].chunks for request in job.requests]
        return PrebuiltSender(job, f"/{job.plan.service.method}", calls, _decode, needs_reply=bool(job.outputs))


def _decode(replies: list[bytes]) -> list[Tensor]:
    """Base64, since an export holds text."""
    return [Tensor(_OUTPUT, "BYTES", (len(replies),), (join_elements(map(base64.b64encode, replies)),))]
