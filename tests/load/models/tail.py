"""Returns IN as OUT after 100 ms, and every fourth request after 2.5 s. No request waits for another."""

from itertools import cycle
from threading import Timer

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.delays_s = cycle([0.1, 0.1, 0.1, 2.5])

    def execute(self, requests):
        for request in requests:
            response = pb.InferenceResponse([pb.Tensor("OUT", request.inputs()[0].as_numpy().copy())])
            arguments = response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            Timer(next(self.delays_s), request.get_response_sender().send, arguments).start()
