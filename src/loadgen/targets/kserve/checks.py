"""Whether a plan suits the model that it meets, checked before any load."""

import math
from collections.abc import Callable, Sequence

from loadgen.errors import LoadgenError
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.tensors import item_bytes
from loadgen.inputs.vary import Variation
from loadgen.inputs.workload import Tensor, Workload
from loadgen.plan import Plan, Sequences
from loadgen.targets.kserve.sdk_clients import OWN_ARGUMENTS

_NOT_IN_JSON = ("FP16", "BF16")


def check_fit(plan: Plan, signature: Signature, workload: Workload, warn: Callable[[str], None]) -> None:
    transport, name = plan.transport, signature.name
    if signature.decoupled and not transport.streaming and plan.service.kind != "triton_c_api":
        raise LoadgenError(f"model '{name}' is decoupled, so it answers only on a stream.\nAdd: -i grpc --streaming")
    if transport.streaming and signature.max_batch_size is None:
        raise LoadgenError("--streaming is Triton's extension, which this server lacks.\nLeave the flag out.")
    if plan.load.mode == "periodic" and not signature.decoupled:
        raise LoadgenError(
            f"--periodic-concurrency-range counts a decoupled model's responses, and '{name}' is not one."
        )
    if plan.load.mode == "schedule" and signature.sequences:
        raise LoadgenError(f"--fixed-schedule sends single requests, and model '{name}' takes sequences.")
    if transport.shared_memory == "none" and signature.max_batch_size is not None:
        _check_json("input", transport.input_format, [each for sent in workload.requests for each in sent.inputs])
        _check_json("output", transport.output_format, signature.outputs)
    if transport.client == "tritonclient":
        _check_sdk_parameters(plan)
    if transport.shared_memory != "none" and transport.output_bytes is not None:
        sizes = [
            (item_bytes(spec.datatype) or 0) * math.prod(max(0, size) for size in spec.shape)
            for spec in signature.outputs
        ]
        if all(sizes) and transport.output_bytes not in sizes:
            warn(f"--output-shared-memory-size has no effect: the outputs of model '{name}' have fixed sizes")
    if plan.data.vary and (validated := next((each for each in workload.requests if each.expected), None)):
        fixed = frozenset(spec.name for spec in signature.inputs if spec.is_shape_tensor)
        varied = Variation(validated, fixed).request.inputs[-1].name
        warn(f"--vary-inputs rewrites the end of input '{varied}', so outputs that depend on it will fail validation")
    if signature.decoupled and any(request.expected for request in workload.requests):
        warn("validation data is held against the first response to each request, and no later one")
    if not signature.sequences and plan.sequences != Sequences():
        warn(f"the --sequence flags have no effect: model '{name}' takes no sequences")


def _check_sdk_parameters(plan: Plan) -> None:
    for name, value in plan.data.parameters.items():
        if name == "headers" or (name in OWN_ARGUMENTS and not (type(value) is int and value >= 0)):
            raise LoadgenError(
                f"tritonclient reserves the request parameter '{name}', and cannot send {value!r} as it.\n"
                "Leave out --client tritonclient, or that --request-parameter."
            )


def _check_json(side: str, tensor_format: str | None, specs: Sequence[TensorSpec | Tensor]) -> None:
    spec = next((spec for spec in specs if spec.datatype in _NOT_IN_JSON), None)
    if tensor_format == "json" and spec is not None:
        raise LoadgenError(
            f"{side} '{spec.name}' is {spec.datatype}, which Triton does not carry as JSON.\n"
            f"Use --{side}-tensor-format binary."
        )
