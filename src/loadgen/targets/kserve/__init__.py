"""Triton and other servers of the KServe v2 protocol, over HTTP and gRPC."""

from loadgen.targets.traits import Traits

TRAITS = Traits(
    kind="triton",
    target=f"{__name__}.target:KServeTarget",
    protocols=("http", "grpc"),
    tensors=True,
    streams=True,
    sequences=True,
    regions=True,
    counters=True,
    preload=(("grpc", f"{__name__}.grpc"),),
)
