"""Answers its oldest request only while it holds seven, so a client that keeps fewer in flight gets stuck.

The 500th request releases the rest.
"""

from collections import deque

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.held, self.count = deque(), 0

    def execute(self, requests):
        for request in requests:
            self.count += 1
            self.held.append((request.get_response_sender(), request.inputs()[0].as_numpy().copy()))
            while len(self.held) >= (1 if self.count == 500 else 7):
                sender, values = self.held.popleft()
                sender.send(pb.InferenceResponse([pb.Tensor("OUT", values)]), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
