"""Any method of any gRPC service."""

from loadgen.targets.traits import Traits

TRAITS = Traits(
    kind="dynamic_grpc",
    target=f"{__name__}.target:DynamicGrpcTarget",
    label="gRPC service",
    protocols=("grpc",),
    port=8000,
    options=("grpc_method", "proto"),
    required_options=("grpc_method",),
    ignored_options=("protocol", "streaming"),
    streams=True,
)
