"""Streams TOKEN 0 to 7: the first after 40 ms, then one every 10 ms, then an empty final response."""

import time
from threading import Thread

import numpy as np
import triton_python_backend_utils as pb


def generate(sender):
    for token, wait_ms in enumerate([40] + [10] * 7):
        time.sleep(wait_ms / 1000)
        sender.send(pb.InferenceResponse([pb.Tensor("TOKEN", np.full(1, token, np.int32))]))
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            Thread(target=generate, args=[request.get_response_sender()], daemon=True).start()
