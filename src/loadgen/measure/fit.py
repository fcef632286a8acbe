"""Whether a plan suits the model that it meets, checked before any load."""

from collections.abc import Callable, Sequence

from loadgen.errors import LoadgenError
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.inputs.workload import Tensor, Workload
from loadgen.plan import Plan, Sequences

_NOT_IN_JSON = ("FP16", "BF16")


def check_fit(plan: Plan, signature: Signature, workload: Workload, warn: Callable[[str], None]) -> None:
    transport, name = plan.transport, signature.name
    if signature.decoupled and not transport.streaming:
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
    if signature.decoupled and any(request.expected for request in workload.requests):
        warn("validation data is held against the first response to each request, and no later one")
    if not signature.sequences and plan.sequences != Sequences():
        warn(f"the --sequence flags have no effect: model '{name}' takes no sequences")


def _check_json(side: str, tensor_format: str | None, specs: Sequence[TensorSpec | Tensor]) -> None:
    spec = next((spec for spec in specs if spec.datatype in _NOT_IN_JSON), None)
    if tensor_format == "json" and spec is not None:
        raise LoadgenError(
            f"{side} '{spec.name}' is {spec.datatype}, which Triton does not carry as JSON.\n"
            f"Use --{side}-tensor-format binary."
        )
