"""TensorFlow Serving's Predict API, over gRPC."""

from loadgen.targets.traits import Traits

TRAITS = Traits(
    kind="tfserving",
    target=f"{__name__}.target:TfServingTarget",
    label="TensorFlow Serving",
    heading="TENSORFLOW_SERVING",
    protocols=("grpc",),
    port=8500,
    options=("model_signature_name",),
    ignored_options=("request_parameter", "vary_inputs"),
    tensors=True,
)
