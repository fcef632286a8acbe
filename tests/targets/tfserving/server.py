"""A server of TensorFlow Serving's PredictionService that echoes its inputs, built from the official definitions."""

import subprocess
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from benchmarks.tools import report
from loadgen.demo.cache import cached
from tests.targets.grpc_server import serving, wait_for_cancel

VERSION = "2.21.0"
SERVICE = "tensorflow.serving.PredictionService"
# Prints the definitions that the generated modules hold, each file after those that it imports.
DUMP = """
import sys
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tensorflow_serving.apis.prediction_service_pb2 import DESCRIPTOR

def with_imports(file):
    return [each for imported in file.dependencies for each in with_imports(imported)] + [file]

files = FileDescriptorSet()
for file in dict.fromkeys(with_imports(DESCRIPTOR)):
    file.CopyToProto(files.file.add())
sys.stdout.buffer.write(files.SerializeToString())
"""
DTYPES = ["FLOAT", "DOUBLE", "HALF", "BFLOAT16", "BOOL", "STRING"]
DTYPES += [f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)]
# By signature: each input's type and shape. None is an unknown rank. The outputs are the same.
SIGNATURES = {
    "serving_default": {"x": ("FLOAT", [-1, 2])},
    "text": {"words": ("STRING", [-1, -1]), "ids": ("INT32", [-1, 2])},
    "all": {dtype: (dtype, [-1, 2]) for dtype in DTYPES},
    "scalar": {"x": ("FLOAT", [-1, 2]), "rate": ("FLOAT", [])},
    "any_rank": {"x": ("FLOAT", None)},
    "complex": {"x": ("COMPLEX64", [1])},
    "__saved_model_init_op": {},
}


def _extract_definitions(folder):
    """Only the generated protobuf modules are taken from the wheels, so the platform does not matter."""
    report(f"Downloading TensorFlow {VERSION} for its protobuf definitions")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--dest={scratch}"]
        pip += ["--platform=manylinux_2_27_x86_64", "--python-version=3.11"]
        subprocess.run([*pip, f"tensorflow-cpu=={VERSION}", f"tensorflow-serving-api=={VERSION}"], check=True)
        for path in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(scratch, [name for name in wheel.namelist() if name.endswith("_pb2.py")])
        (folder / "serving.pb").write_bytes(subprocess.check_output([sys.executable, "-c", DUMP], cwd=scratch))


@cache
def _pool():
    path = cached(f"tensorflow-serving-definitions-{VERSION}", _extract_definitions, report) / "serving.pb"
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file:
        pool.Add(file)
    return pool


def official(name):
    """The class of a message, such as "serving.PredictRequest"."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"tensorflow.{name}"))


def _metadata(request, context):
    if request.model_spec.name == "frozen":
        wait_for_cancel(context)
    if request.model_spec.name == "absent":
        context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found for request: Latest(absent)")
    assert list(request.metadata_field) == ["signature_def"]
    signatures = official("serving.SignatureDefMap")()
    for name, tensors in SIGNATURES.items():
        definition = signatures.signature_def[name]
        for key, (dtype, shape) in tensors.items():
            dims = {"unknown_rank": True} if shape is None else {"dim": [{"size": size} for size in shape]}
            info = official("TensorInfo")(name=f"{key}:0", dtype=f"DT_{dtype}", tensor_shape=dims)
            definition.inputs[key].CopyFrom(info)
            definition.outputs[f"out_{key}"].CopyFrom(info)
    reply = official("serving.GetModelMetadataResponse")(model_spec=request.model_spec)
    reply.metadata["signature_def"].Pack(signatures)
    return reply


@contextmanager
def tf_serving():
    """Yields its `url`, and the `requests` and `headers` of each Predict call. Some model names choose a fault."""
    seen = SimpleNamespace(requests=[], headers=[])

    def predict(request, context):
        seen.requests.append(request)
        seen.headers.append(dict(context.invocation_metadata()))
        name, reply = request.model_spec.name, official("serving.PredictResponse")(model_spec=request.model_spec)
        if name == "picky" and request.inputs["x"].float_val[0] < 0:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "x is negative")
        for key, tensor in request.inputs.items() if name != "silent" else ():
            reply.outputs[f"out_{key}"].CopyFrom(tensor)
        return reply

    def handler(answer, request):
        return grpc.unary_unary_rpc_method_handler(
            answer, official(f"serving.{request}").FromString, lambda reply: reply.SerializeToString()
        )

    methods = {
        "GetModelMetadata": handler(_metadata, "GetModelMetadataRequest"),
        "Predict": handler(predict, "PredictRequest"),
    }
    assert methods.keys() <= set(_pool().FindServiceByName(SERVICE).methods_by_name)
    with serving({SERVICE: methods}) as seen.url:
        yield seen
