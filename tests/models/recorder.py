"""Appends a line about each request to records.jsonl in the model's folder, and echoes its inputs.

Input X comes back as OUT_X, and IN as OUT. An output whose input was left out holds one zero for each row.
"""

import ctypes
import hashlib
import json
import math
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb


class DLTensor(ctypes.Structure):
    """The start of DLPack's struct. numpy has no BF16, so such tensors come and go as capsules."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )
    BFLOAT = 4

    @classmethod
    def inside(cls, capsule):
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        return cls.from_address(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


def raw_bytes(tensor, datatype):
    if datatype == "BF16":
        capsule = tensor.to_dlpack()
        return ctypes.string_at(DLTensor.inside(capsule).data, 2 * math.prod(tensor.shape()))
    if datatype == "BYTES":
        return b"".join(len(item).to_bytes(4, "little") + item for item in tensor.as_numpy().flat)
    return tensor.as_numpy().tobytes()


def echo(output, given, rows):
    name, datatype = output["name"], output["data_type"]
    if datatype == "TYPE_BF16":
        bits = np.zeros((rows, 1), np.uint16)
        if given:
            bits = np.frombuffer(raw_bytes(given, "BF16"), np.uint16).reshape(given.shape())
        capsule = pb.Tensor(name, bits).to_dlpack()  # numpy's own capsule would crash the backend.
        DLTensor.inside(capsule).type_code = DLTensor.BFLOAT
        return pb.Tensor.from_dlpack(name, capsule)
    if given:
        return pb.Tensor(name, given.as_numpy())
    zero = b"0" if datatype == "TYPE_STRING" else 0
    return pb.Tensor(name, np.full((rows, 1), zero, pb.triton_string_to_numpy(datatype)))


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.datatypes = {each["name"]: each["data_type"][5:].replace("STRING", "BYTES") for each in config["input"]}
        self.outputs = config["output"]
        self.records = Path(args["model_repository"], "records.jsonl")

    def execute(self, requests):
        at_ns = time.monotonic_ns()
        return [self.respond(request, at_ns) for request in requests]

    def respond(self, request, at_ns):
        inputs = {tensor.name(): tensor for tensor in request.inputs()}
        record = {
            "at_ns": at_ns,
            "id": request.request_id(),
            "parameters": json.loads(request.parameters()),
            "correlation_id": request.correlation_id(),
            "flags": request.flags(),
            "outputs": sorted(request.requested_output_names()),
            "inputs": {name: self.describe(tensor) for name, tensor in inputs.items() if name in self.datatypes},
        }
        with self.records.open("a") as file:
            file.write(json.dumps(record) + "\n")
        rows = request.inputs()[0].shape()[0]
        return pb.InferenceResponse([echo(each, inputs.get(each["name"][4:] or "IN"), rows) for each in self.outputs])

    def describe(self, tensor):
        datatype = self.datatypes[tensor.name()]
        raw = raw_bytes(tensor, datatype)
        return {
            "datatype": datatype,
            "shape": [int(size) for size in tensor.shape()],
            "sha256": hashlib.sha256(raw).hexdigest(),
            "hex": raw.hex() if len(raw) <= 64 else None,
        }
