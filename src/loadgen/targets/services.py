"""What a run needs to know of each kind of service before it sends anything."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from loadgen.inputs.build import build_workload
from loadgen.inputs.signature import Document
from loadgen.inputs.workload import Workload
from loadgen.plan import Plan
from loadgen.targets.kserve.control import Control
from loadgen.targets.kserve.discovery import Composition, describe_model, greet


@dataclass(frozen=True)
class Description:
    server: Document  # KServe's server metadata.
    model: Composition
    workload: Workload
    controls: tuple[Control, ...] = ()  # For each endpoint, where the service has control calls.


async def describe_service(plan: Plan, stack: AsyncExitStack) -> Description:
    """The stack closes what is opened here."""
    if plan.service.kind == "openai":
        from loadgen.targets.openai.sender import describe

        signature, workload = describe(plan)
        return Description({}, Composition(plan.model, "", signature), workload)
    controls: list[Control] = []
    for endpoint in plan.connection.endpoints:
        if plan.service.kind == "triton_c_api":
            from loadgen.targets.c_api.sender import start_server

            controls.append(await start_server(plan))
        else:
            controls.append(Control(plan.connection, endpoint))
        stack.push_async_callback(controls[-1].close)
    described = [(await greet(each), await describe_model(each, plan.model, plan.version)) for each in controls]
    server, model = described[0]
    workload = build_workload(model.signature, plan.data, plan.seed, plan.load.mode == "schedule")
    return Description(server, model, workload, tuple(controls))
