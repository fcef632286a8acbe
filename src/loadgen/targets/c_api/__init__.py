"""A Triton inside this process, through its C API."""

from loadgen.targets.traits import Traits

TRAITS = Traits(
    kind="triton_c_api",
    target=f"{__name__}.target:CApiTarget",
    options=("triton_server_directory", "model_repository"),
    required_options=("triton_server_directory", "model_repository"),
    in_process=True,
    tensors=True,
    streams=True,
    sequences=True,
    counters=True,
)
