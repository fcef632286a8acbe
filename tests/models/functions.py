"""Models of a few lines each. The config's `function` parameter names the one that answers a request."""

import json
import time

import numpy as np
import triton_python_backend_utils as pb

totals = {}


def add(request, inputs):
    return {"OUT": sum(inputs.values())}


def tally(request, inputs):
    sequence, flags = request.correlation_id(), request.flags()
    total = inputs["IN"] + (0 if flags & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START else totals.pop(sequence))
    if not flags & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
        totals[sequence] = total
    return {"SUM": total}


def shout(request, inputs):
    times = int(inputs["TIMES"][0, 0]) % 4 if "TIMES" in inputs else 1
    return {"UPPER": np.array([[text.upper() * times] for (text,) in inputs["TEXT"]], object)}


def detect(request, inputs):
    rows, _, height, width = inputs["images"].shape
    cells = sum((height >> shift) * (width >> shift) for shift in (3, 4, 5))
    return {"output0": np.ones((rows, 84, cells), np.float16)}


def crop(request, inputs):
    rows = len(inputs["images"])
    return {"output0": inputs["images"].reshape(rows, -1)[:, : 84 * 5040].reshape(rows, 84, 5040).copy()}


def count_up(request, inputs):
    return {"RANGE": np.arange(inputs["N"].item(), dtype=np.int32), "SAME": inputs["N"]}


def flat_text(request, inputs):
    return {"OUT": inputs["IN"].ravel()}


def nothing(request, inputs):
    return {}


def count_values(request, inputs):
    return {"OUT": np.array([values.size for _, values in sorted(inputs.items())], np.int64)}


def call_paced(request, inputs):
    reply = pb.InferenceRequest(model_name="paced", inputs=request.inputs(), requested_output_names=["OUT"]).exec()
    return {"OUT": reply.output_tensors()[0].as_numpy().copy()}


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        settings = {name: json.loads(value["string_value"]) for name, value in parameters.items()}
        self.function = globals()[settings["function"]]
        self.sleep_ms = settings.get("sleep_ms", 0)

    def execute(self, requests):
        time.sleep(self.sleep_ms / 1000)
        return [self.respond(request) for request in requests]

    def respond(self, request):
        outputs = self.function(request, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        return pb.InferenceResponse([pb.Tensor(name, values) for name, values in outputs.items()])
