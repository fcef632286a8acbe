"""Streams five responses 5 ms apart, and records how many requests are open as each arrives.

Requests take turns at the config's `endings`:

empty     an empty final response
flagged   the fifth response is the final one
fatal     an error in place of the third, as the final response
error     an error in place of the third, and the rest follow
silent    no response but the empty final one
"""

import json
import time
from itertools import cycle
from pathlib import Path
from threading import Thread

import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, args):
        self.endings = cycle(json.loads(json.loads(args["model_config"])["parameters"]["endings"]["string_value"]))
        self.records = Path(args["model_repository"], "records.jsonl")
        self.open = set()

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            self.open.add(sender)
            with self.records.open("a") as file:
                file.write(json.dumps({"open": len(self.open)}) + "\n")
            values = request.inputs()[0].as_numpy().copy()
            Thread(target=self.generate, args=[sender, values, next(self.endings)], daemon=True).start()

    def generate(self, sender, values, ending):
        responses = [pb.InferenceResponse([pb.Tensor("OUT", values)]) for _ in range(0 if ending == "silent" else 5)]
        if ending in ("fatal", "error"):
            responses[2] = pb.InferenceResponse(error=pb.TritonError("planned failure"))
        *early, last = {"flagged": responses, "fatal": responses[:3]}.get(ending, [*responses, None])
        for response in early:
            sender.send(response)
            time.sleep(0.005)
        self.open.remove(sender)
        sender.send(last, FINAL)
