"""Records the steps of sequences as the recorder does, and fails every seventh."""

import json
from pathlib import Path

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.records = Path(args["model_repository"], "records.jsonl")
        self.count = 0

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        self.count += 1
        values, failed = request.inputs()[0].as_numpy(), self.count % 7 == 0
        record = {"correlation_id": request.correlation_id(), "flags": request.flags(), "failed": failed}
        with self.records.open("a") as file:
            file.write(json.dumps(record | {"inputs": {"IN": {"hex": values.tobytes().hex()}}}) + "\n")
        if failed:
            return pb.InferenceResponse(error=pb.TritonError("planned failure"))
        return pb.InferenceResponse([pb.Tensor("OUT", values)])
