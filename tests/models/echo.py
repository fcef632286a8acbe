"""Returns IN as OUT. The config's parameters say how late, and how often it fails instead.

sleep_ms                   for each batch; a list has one for each version
row_ms                     added for each row of a batch
first_ms                   added to the first batch
stall_ms, stall_every_ms   added to one batch in each such period
fail_every, failure        every nth request gets this error
fail_after                 every request after so many fails
keep                       OUT holds only so many elements, whatever the signature says
"""

import json
import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.settings = {name: json.loads(value["string_value"]) for name, value in parameters.items()}
        sleep_ms = self.settings.get("sleep_ms", 0)
        self.sleep_ms = sleep_ms[int(args["model_version"]) - 1] if isinstance(sleep_ms, list) else sleep_ms
        self.stalled_at = time.monotonic()
        self.count = 0

    def execute(self, requests):
        sleep_ms = self.sleep_ms + self.settings.pop("first_ms", 0)
        if "row_ms" in self.settings:
            sleep_ms += self.settings["row_ms"] * sum(int(request.inputs()[0].shape()[0]) for request in requests)
        now = time.monotonic()
        if "stall_ms" in self.settings and (now - self.stalled_at) * 1000 >= self.settings["stall_every_ms"]:
            self.stalled_at = now
            sleep_ms += self.settings["stall_ms"]
        if sleep_ms:
            time.sleep(sleep_ms / 1000)
        return [self.respond(request) for request in requests]

    def respond(self, request):
        self.count += 1
        if "fail_every" in self.settings and self.count % self.settings["fail_every"] == 0:
            return pb.InferenceResponse(error=pb.TritonError(self.settings["failure"]))
        if self.count > self.settings.get("fail_after", self.count):
            return pb.InferenceResponse(error=pb.TritonError("worn out"))
        values = pb.get_input_tensor_by_name(request, "IN").as_numpy()
        return pb.InferenceResponse([pb.Tensor("OUT", values[: self.settings.get("keep")])])
