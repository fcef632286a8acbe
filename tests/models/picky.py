"""Returns IN as OUT after 10 ms. Its `mode` parameter makes it fail to load ("unloadable") or to answer ("failing")."""

import json
import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_dynamic_batching()
        return config

    def initialize(self, args):
        self.mode = json.loads(args["model_config"]).get("parameters", {}).get("mode", {}).get("string_value")
        if self.mode == "unloadable":
            raise MemoryError("no room")

    def execute(self, requests):
        time.sleep(0.01)
        if self.mode == "failing":
            return [pb.InferenceResponse(error=pb.TritonError("out of memory")) for _ in requests]
        return [pb.InferenceResponse([pb.Tensor("OUT", request.inputs()[0].as_numpy())]) for request in requests]
