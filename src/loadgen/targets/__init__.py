"""The kinds of service. Each is a folder with its `TRAITS` and a `Target`; base.py has the interface.

Importing this package is quick: a target's own modules are loaded only when a run needs them.
"""

from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from loadgen.errors import LoadgenError
from loadgen.plan import Plan, Service
from loadgen.targets.traits import Traits

if TYPE_CHECKING:
    from loadgen.targets.base import Job, Sender, Target

_FOLDERS = ("kserve", "c_api", "openai", "tfserving", "torchserve", "dynamic_grpc")

KINDS: dict[str, Traits] = {
    traits.kind: traits for traits in (import_module(f"{__name__}.{folder}").TRAITS for folder in _FOLDERS)
}


def traits_of(plan: Plan | Service) -> Traits:
    kind = (plan.service if isinstance(plan, Plan) else plan).kind
    if kind not in KINDS:
        raise LoadgenError(f"the service kind {kind!r} is unknown.\nThis loadgen knows {', '.join(KINDS)}.")
    return KINDS[kind]


def target_class(plan: Plan) -> "type[Target]":
    target: type[Target] = resolve_name(traits_of(plan).target)
    return target


def make_sender(job: "Job") -> "Sender":
    return target_class(job.plan).make_sender(job)


def worker_module(plan: Plan) -> str:
    """The module that a worker process imports while the parent is still describing the model."""
    traits = traits_of(plan)
    return dict(traits.preload).get(plan.connection.protocol, traits.target.partition(":")[0])
