"""The service of protos/words/v1, with a method of each of gRPC's four kinds. It records every call."""

import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tests.targets.grpc_server import serving, wait_for_cancel

SERVICE = "words.v1.Words"
PROTOS = Path(__file__).parent / "protos"
PROTO = PROTOS / "words/v1/service.proto"


@cache
def descriptor_set():
    with tempfile.NamedTemporaryFile() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", "--include_imports", f"-o{out.name}"]
        subprocess.run([*protoc, PROTO], check=True)
        return out.read()


@cache
def pool():
    definitions = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set()).file:
        definitions.Add(file)
    return definitions


def word(text="", **fields):
    return message_factory.GetMessageClass(pool().FindMessageTypeByName("words.v1.Word"))(text=text, **fields)


def generator(path, *messages, then=b""):
    """A step whose command writes these messages as perf_analyzer wants them, from a new file at `path`."""
    serialized = [message.SerializeToString() for message in messages]
    path.write_bytes(b"".join(len(each).to_bytes(4, sys.byteorder) + each for each in serialized) + then)
    return {"message_generator": f"cat {shlex.quote(str(path))}"}


def _one_file_at_a_time(requests, context):
    """Reflection as a server may give it: only version 1, and a file without those that it imports."""
    for reply in reflection.ReflectionServicer([SERVICE], pool()).ServerReflectionInfo(requests, context):
        del reply.file_descriptor_response.file_descriptor_proto[1:]
        yield reply


@contextmanager
def words_server(reflects="v1alpha"):
    """Yields its `url`, and the method and messages of its `calls`.

    To a method that streams, a last word "fail" or "hang" does so, and a first word "mute" gets no response.
    """
    seen = SimpleNamespace(calls=[])
    codec = type(word()).FromString, type(word()).SerializeToString

    def method(name, answer):
        def handle(requests, context):
            if not (messages := list(requests)):  # perf_analyzer opens a call that it never uses.
                return
            seen.calls.append((name, messages))
            if messages[0].text != "mute":
                yield from answer(messages)
            if messages[-1].text == "fail":
                context.abort(grpc.StatusCode.INTERNAL, "planned failure")
            if messages[-1].text == "hang":
                wait_for_cancel(context)

        return grpc.stream_stream_rpc_method_handler(handle, *codec)

    def say(request, context):
        seen.calls.append(("Say", [request]))
        return request

    services = {
        SERVICE: {
            "Say": grpc.unary_unary_rpc_method_handler(say, *codec),
            "Repeat": method("Repeat", lambda words: words * words[0].times),
            "Join": method("Join", lambda words: [word(" ".join(each.text for each in words))]),
            "Echo": method("Echo", lambda words: words),
        }
    }
    more = []
    if reflects == "v1alpha":
        more.append(lambda server: reflection.enable_server_reflection([SERVICE], server, pool()))
    elif reflects == "v1":
        coding = reflection_pb2.ServerReflectionRequest.FromString, lambda reply: reply.SerializeToString()
        handler = grpc.stream_stream_rpc_method_handler(_one_file_at_a_time, *coding)
        services["grpc.reflection.v1.ServerReflection"] = {"ServerReflectionInfo": handler}
    with serving(services, *more) as seen.url:
        yield seen
