"""Stands in for a model on a GPU. Its instances prepare their batches side by side, and take turns on one device."""

import fcntl
import json
import time
from pathlib import Path

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.cost = {name: float(value["string_value"]) for name, value in parameters.items()}
        self.device = Path(__file__).open()  # noqa: SIM115

    def execute(self, requests):
        inputs = [pb.get_input_tensor_by_name(request, "IN").as_numpy() for request in requests]
        rows = sum(map(len, inputs))
        time.sleep(self.cost["host_ms"] / 1000)
        fcntl.flock(self.device, fcntl.LOCK_EX)
        time.sleep((self.cost["batch_ms"] + self.cost["row_ms"] * rows ** self.cost["exponent"]) / 1000)
        fcntl.flock(self.device, fcntl.LOCK_UN)
        return [pb.InferenceResponse([pb.Tensor("OUT", each)]) for each in inputs]
