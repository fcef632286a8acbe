"""From a model's signature and the data flags to the requests that are sent."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise

from loadgen.errors import LoadgenError
from loadgen.inputs import limits
from loadgen.inputs.files import read_streams
from loadgen.inputs.generate import generate
from loadgen.inputs.layout import Layout, check_request_size
from loadgen.inputs.signature import Signature
from loadgen.inputs.steps import Step, check_step
from loadgen.inputs.tensors import show_shape
from loadgen.inputs.workload import Request, Tensor, Workload
from loadgen.plan import Data

TIMES = 'Give each step of a JSON file its milliseconds from the start: "timestamp": [250]'


def build_workload(signature: Signature, data: Data, seed: int, scheduled: bool = False) -> Workload:
    """When scheduled, there is one request for each step, in the order of their times."""
    layout = Layout(signature, data)
    if not data.files:
        if scheduled:
            raise LoadgenError(f"--fixed-schedule needs --input-data.\n{TIMES}")
        return Workload((generate(layout, data, seed),), (range(1),), warnings=tuple(layout.warnings))
    if scheduled and data.batch_size > 1:
        raise LoadgenError(f"-b {data.batch_size}: --fixed-schedule sends each step once, at its own time.\nUse -b 1.")
    written, nested = read_streams(data.files, signature, layout.warnings)
    steps = [check_step(step, layout) for stream in written for step in stream]
    lengths = [len(stream) for stream in written]
    del written  # Parsed JSON takes several times the room of the tensors.
    if scheduled:
        if nested and signature.sequences:
            raise LoadgenError("--fixed-schedule cannot follow streams.\nGive a flat list of steps.")
        if untimed := next((step for step in steps if step.at_ms is None), None):
            raise LoadgenError(f"{_origin([untimed])} has no timestamp, which --fixed-schedule needs.\n{TIMES}")
        steps.sort(key=lambda step: step.at_ms or 0)
    requests = _requests(steps, layout)
    ends = [len(requests)] if scheduled or data.batch_size > 1 else accumulate(lengths)
    streams = tuple(range(start, end) for start, end in pairwise([0, *ends]))
    return Workload(requests, streams, len(steps) if len(streams) == 1 else lengths[0], tuple(layout.warnings))


def _requests(steps: list[Step], layout: Layout) -> tuple[Request, ...]:
    """Consecutive steps, wrapping around, until the batches repeat."""
    size = layout.batch_size
    total = math.lcm(len(steps), size)
    if total > limits.BATCHED_STEPS:
        raise LoadgenError(
            f"-b {size} over {len(steps):,} steps makes batches of {total:,} steps in all before they repeat, "
            f"over the limit of {limits.BATCHED_STEPS:,}.\nGive a number of steps that is a multiple of {size}."
        )
    if size > 1 and any(step.expected.keys() != steps[0].expected.keys() for step in steps):
        layout.warnings.append("with -b, an output is validated only where every step of the batch gives its values.")
    cycle = steps * (total // len(steps))
    return tuple(_request(cycle[start : start + size], layout) for start in range(0, total, size))


def _request(batch: Sequence[Step], layout: Layout) -> Request:
    first, origin = batch[0], _origin(batch)
    for step in batch[1:]:
        if problem := _disagreement(first, step, layout):
            raise LoadgenError(
                f"-b {len(batch)} cannot join {_origin([first])} and {_origin([step])}: {problem}.\n"
                "Make them agree, or use -b 1."
            )
    inputs = tuple(
        layout.join(item.spec, item.shape, tuple(step.inputs[name].data for step in batch))
        for name, item in first.inputs.items()
    )
    check_request_size(sum(tensor.size for tensor in inputs), origin)
    expected = []
    for name, (spec, _, _) in first.expected.items():
        if all(name in step.expected for step in batch):
            items = [step.expected[name] for step in (batch[:1] if spec.is_shape_tensor else batch)]
            count = sum(item.shape[0] for item in items)
            expected.append(Tensor(name, spec.datatype, (count,), tuple(item.data for item in items)))
    return Request(inputs, tuple(expected), origin, first.at_ms)


def _disagreement(first: Step, other: Step, layout: Layout) -> str | None:
    if first.inputs.keys() != other.inputs.keys():
        return f"only one of them has input {min(first.inputs.keys() ^ other.inputs.keys())!r}"
    for name, (spec, shape, data) in first.inputs.items():
        item = other.inputs[name]
        if item.shape != shape or item.spec.datatype != spec.datatype:
            forms = spec.datatype + show_shape(shape), item.spec.datatype + show_shape(item.shape)
            return f"input {name!r} is {forms[0]} in one and {forms[1]} in the other"
        if not layout.batches(spec) and item.data != data:
            return f"input {name!r} is sent once for the whole batch, but its values differ"
    return None


def _origin(batch: Sequence[Step]) -> str:
    parts = []
    for source, group in groupby(batch, lambda step: step.source):
        numbers = [step.number for step in group]
        listed = ", ".join(map(str, numbers if len(numbers) <= 4 else [*numbers[:2], "...", numbers[-1]]))
        parts.append(f"{source}, step{'s' * (len(numbers) > 1)} {listed}")
    return "; ".join(parts if len(parts) <= 3 else [parts[0], "...", parts[-1]])
