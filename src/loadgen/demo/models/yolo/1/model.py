"""Stands in for a detector: sleeps once for each batch, and finds nothing."""

import functools
import time

import numpy as np
import triton_python_backend_utils as pb


@functools.lru_cache(maxsize=4)
def detections(rows):
    """A tensor is copied to the backend's shared memory when first sent, so sending the same one again is free."""
    return pb.Tensor("output0", np.zeros((rows, 84, 5040), np.float16))


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.005)
        rows = (pb.get_input_tensor_by_name(request, "images").shape()[0] for request in requests)
        return [pb.InferenceResponse([detections(int(count))]) for count in rows]
