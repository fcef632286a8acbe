"""Returns IN as OUT after 200 ms, for up to 64 requests at once.

A model that is not decoupled may still answer after execute() returns. Triton's compute time leaves that wait out.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import triton_python_backend_utils as pb


def respond(sender, values):
    time.sleep(0.2)
    sender.send(pb.InferenceResponse([pb.Tensor("OUT", values)]), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def initialize(self, args):
        self.pool = ThreadPoolExecutor(64)

    def execute(self, requests):
        for request in requests:
            self.pool.submit(respond, request.get_response_sender(), request.inputs()[0].as_numpy().copy())
