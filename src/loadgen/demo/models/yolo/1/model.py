"""Stands in for a detector: sleeps for as long as a batch might take on a GPU, and finds nothing."""

import functools
import json
import time

import numpy as np
import triton_python_backend_utils as pb


@functools.lru_cache(maxsize=4)
def detections(rows):
    """A tensor is copied to the backend's shared memory when first sent, so sending the same one again is free."""
    return pb.Tensor("output0", np.zeros((rows, 84, 5040), np.float16))


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.batch_ms, self.row_ms = (float(parameters[name]["string_value"]) for name in ("batch_ms", "row_ms"))
        self.done_at = 0.0

    def execute(self, requests):
        rows = [int(pb.get_input_tensor_by_name(request, "images").shape()[0]) for request in requests]
        now, cost_s = time.monotonic(), (self.batch_ms + self.row_ms * sum(rows)) / 1000
        # Under load, the time that Triton took to copy tensors since the last batch counts as part of this one,
        # so the model keeps its pace on a slow host. A lone request always sleeps in full.
        back_to_back = len(requests) > 1 and now < self.done_at + 2 * cost_s
        self.done_at = (self.done_at if back_to_back else now) + cost_s
        time.sleep(max(0.0, self.done_at - now))
        return [pb.InferenceResponse([detections(count)]) for count in rows]
