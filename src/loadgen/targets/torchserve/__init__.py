"""TorchServe's inference API, over HTTP."""

from loadgen.targets.traits import Traits

TRAITS = Traits(
    kind="torchserve",
    target=f"{__name__}.target:TorchServeTarget",
    label="TorchServe",
    protocols=("http",),
    versions=True,
)
