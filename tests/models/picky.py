"""Returns IN as OUT after 10 ms. Its parameters make it fail.

mode   "unloadable" fails to load, "failing" to answer, and "short" leaves values out
room   only so many instances fit at once
"""

import json
import socket
import time
from contextlib import suppress

import triton_python_backend_utils as pb


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.set_dynamic_batching()
        return config

    def initialize(self, args):
        parameters = json.loads(args["model_config"]).get("parameters", {})
        self.mode, room = (parameters.get(name, {}).get("string_value") for name in ("mode", "room"))
        if self.mode == "unloadable" or (room and not self.take_a_place(args["model_repository"], int(room))):
            raise MemoryError("no room")

    def take_a_place(self, folder, places):
        """A place is a socket's name, which is free again once the instance that held it has ended."""
        self.place = socket.socket(socket.AF_UNIX)
        for attempt in range(20 * places):
            with suppress(OSError):
                self.place.bind(f"\0{folder}/{attempt % places}")
                return True
            time.sleep(0.02)
        return False

    def execute(self, requests):
        time.sleep(0.01)
        if self.mode == "failing":
            return [pb.InferenceResponse(error=pb.TritonError("out of memory")) for _ in requests]
        values = (request.inputs()[0].as_numpy()[: 1 if self.mode == "short" else None] for request in requests)
        return [pb.InferenceResponse([pb.Tensor("OUT", each)]) for each in values]
