"""Builds and runs responder.c, with the replies that Triton gives for `tiny` and those of a streamed chat."""

import json
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tritonclient.grpc import service_pb2 as messages

from loadgen.wire.grpc import framed

_GAP_BUCKETS = 1 << 20


@dataclass(frozen=True)
class Responder:
    """A running responder. Both addresses are the same host:port."""

    process: subprocess.Popen[bytes]
    http: str
    grpc: str
    record: np.ndarray

    def replies(self) -> int:
        """How many inference replies and tokens it has sent."""
        return int(self.record[0])

    def gap_us(self, percent: float) -> int:
        """A percentile of the gaps between the tokens of a stream, as they were really sent."""
        counts = self.record[1:].cumsum()
        return int(np.searchsorted(counts, counts[-1] * percent / 100))


@contextmanager
def responder(cores: Iterable[int], tokens: int = 1, gap_s: float = 0.0) -> Iterator[Responder]:
    """Answers for the model `tiny`, and streams chat completions of so many tokens, on these cores."""
    with tempfile.TemporaryDirectory(prefix="loadgen-responder-") as name:
        folder = Path(name)
        files = _http_replies() | _grpc_replies() | _chat_replies(tokens) | {"record": bytes(8 + 8 * _GAP_BUCKETS)}
        for file, content in files.items():
            (folder / file).write_bytes(content)
        program = folder / "responder"
        subprocess.run(["cc", "-O2", "-Wall", Path(__file__).with_suffix(".c"), "-o", program], check=True)
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
        command = [*pinned, program, folder, str(tokens), str(round(gap_s * 1e6))]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                address = f"127.0.0.1:{int(process.stdout.readline())}"
                yield Responder(process, address, address, np.memmap(folder / "record", np.uint64, "r"))
            finally:
                process.kill()


_SERVER = {"name": "responder", "version": "1", "extensions": ["model_configuration", "binary_tensor_data"]}
_INPUT, _OUTPUT = ({"name": name, "datatype": "FP32", "shape": [16]} for name in ("IN", "OUT"))
_METADATA = {"name": "tiny", "versions": ["1"], "inputs": [_INPUT], "outputs": [_OUTPUT]}
_CONFIG = {
    "name": "tiny",
    "max_batch_size": 0,
    "input": [{"name": "IN", "data_type": "TYPE_FP32", "dims": [16]}],
    "output": [{"name": "OUT", "data_type": "TYPE_FP32", "dims": [16]}],
}
_MODEL = {"model_name": "tiny", "model_version": "1"}


def _json(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _http_replies() -> dict[str, bytes]:
    def reply(body: bytes, headers: bytes = b"Content-Type: application/json", status: bytes = b"200 OK") -> bytes:
        return b"HTTP/1.1 %b\r\n%b\r\nContent-Length: %d\r\n\r\n%b" % (status, headers, len(body), body)

    text = _json(_MODEL | {"outputs": [_OUTPUT | {"parameters": {"binary_data_size": 64}}]})
    binary = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d" % len(text)
    return {
        "http_server": reply(_json(_SERVER)),
        "http_metadata": reply(_json(_METADATA)),
        "http_config": reply(_json(_CONFIG)),
        "http_infer": reply(text + bytes(64), binary),
        "http_missing": reply(b"{}", status=b"404 Not Found"),
    }


def _grpc_replies() -> dict[str, bytes]:
    response = _MODEL | {"outputs": [_OUTPUT], "raw_output_contents": [bytes(64)]}
    streamed = response | {"id": "#" * 12, "parameters": {"triton_final_response": {"bool_param": True}}}
    replies = {
        "grpc_server": messages.ServerMetadataResponse(**_SERVER),
        "grpc_metadata": messages.ModelMetadataResponse(**_METADATA),
        "grpc_config": messages.ModelConfigResponse(config=_CONFIG),
        "grpc_infer": messages.ModelInferResponse(**response),
        "grpc_stream": messages.ModelStreamInferResponse(infer_response=streamed),
    }
    return {name: b"".join(framed([reply.SerializeToString()])) for name, reply in replies.items()}


def _chat_replies(tokens: int) -> dict[str, bytes]:
    """Each event is one HTTP chunk, with the fields that vLLM sends."""

    def chunk(data: bytes) -> bytes:
        return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)

    def event(**fields: object) -> bytes:
        common = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 1, "model": "tiny"}
        return chunk(_json(common | fields))

    def delta(finish_reason: str | None = None, **fields: str) -> bytes:
        return event(choices=[{"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish_reason}])

    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    usage = {"prompt_tokens": 16, "completion_tokens": tokens, "total_tokens": 16 + tokens}
    return {
        "chat_start": head + delta(role="assistant", content=""),
        "chat_short_token": delta(content=" a"),
        "chat_long_token": delta(content=" token"),
        "chat_end": delta("length") + event(choices=[], usage=usage) + chunk(b"[DONE]") + b"0\r\n\r\n",
    }
