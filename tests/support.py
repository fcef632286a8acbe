"""The models that tests measure, a real Triton that serves them, and loadgen as a user runs it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from loadgen.demo import server

SCRIPTS = Path(__file__).parent / "models"
DATATYPES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "BF16", "FP32", "FP64", "BYTES"),
)


@dataclass(frozen=True)
class Model:
    """A model's folder, in short. With no arguments, it echoes FP32 [4] at once."""

    script: str | Path | None = "echo.py"  # In tests/models, or a full path. An ensemble has none.
    inputs: tuple[str, ...] = ("IN FP32 [4]",)  # Name, datatype, dims, and then any more of that tensor's config.
    outputs: tuple[str, ...] = ("OUT FP32 [4]",)
    max_batch_size: int = 0
    config: str = ""  # The rest of config.pbtxt.
    parameters: dict = field(default_factory=dict)  # For the script, each as JSON.
    versions: int = 1
    needs: tuple[str, ...] = ()  # The models that it calls.

    def write(self, folder):
        lines = [f'name: "{folder.name}"', f"max_batch_size: {self.max_batch_size}", self.config]
        lines.append('backend: "python" instance_group { kind: KIND_CPU }' if self.script else 'platform: "ensemble"')
        for kind, tensors in (("input", self.inputs), ("output", self.outputs)):
            for name, datatype, rest in (tensor.split(maxsplit=2) for tensor in tensors):
                datatype = datatype.replace("BYTES", "STRING")
                lines.append(f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {rest} }}')
        for name, value in self.parameters.items():
            lines.append(f'parameters {{ key: "{name}" value {{ string_value: {json.dumps(json.dumps(value))} }} }}')
        for version in range(1, self.versions + 1):
            (folder / str(version)).mkdir(parents=True)
            if self.script:
                shutil.copy(SCRIPTS / self.script, folder / f"{version}/model.py")
        (folder / "config.pbtxt").write_text("\n".join(lines))


def echo(**parameters):
    """An FP32 [4] model that takes one request at a time. models/echo.py lists the parameters."""
    return Model(parameters=parameters)


def ensemble(*steps):
    """An ensemble from IN to OUT. A step is a model, the tensor for each of its inputs, and a name for its OUT."""
    config = ""
    for model, inputs, output in steps:
        config += f'step {{ model_name: "{model}" model_version: -1 output_map {{ key: "OUT" value: "{output}" }} '
        config += " ".join(f'input_map {{ key: "{key}" value: "{value}" }}' for key, value in inputs.items()) + " }\n"
    return Model(None, config=f"ensemble_scheduling {{ {config} }}", needs=tuple(step[0] for step in steps))


SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 5000000 oldest { max_candidate_sequences: 64 } }"
STRING_SEQUENCES = """sequence_batching { oldest { max_candidate_sequences: 8 }
    control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING } } }"""

# Each is a Model, or a folder to copy.
MODELS = {
    "yolo": Model(  # The demo's script and tensors, at a quicker pace.
        server.MODELS / "yolo/1/model.py",
        ("images FP16 [3, 384, 640]",),
        ("output0 FP16 [84, 5040]",),
        max_batch_size=32,
        config="dynamic_batching { max_queue_delay_microseconds: 2000 }",
        parameters={"batch_ms": 5, "row_ms": 0},
    ),
    "paced": server.MODELS / "paced",
    "quick": Model(max_batch_size=8),
    "slow": echo(sleep_ms=1500),
    "cold": echo(sleep_ms=5, first_ms=3000),  # Triton.reload makes it cold again.
    "flaky": echo(sleep_ms=2, fail_every=20, failure="planned failure"),
    "refusing": echo(fail_every=1, failure="planned refusal"),
    "stalling": echo(sleep_ms=1, stall_ms=400, stall_every_ms=2000),
    "liar": echo(keep=0),
    "parallel": Model("parallel.py"),
    "broken": Model("broken.py"),
    "versioned": Model(config="version_policy { all {} }", parameters={"sleep_ms": [2, 8]}, versions=2),
    "cached": Model(config="response_cache { enable: true }", parameters={"sleep_ms": 5}),
    "batcher": Model("echo.py", ("IN INT32 [-1]",), ("OUT INT32 [-1]",), 64, "dynamic_batching {}", {"sleep_ms": 5}),
    "tokens": Model(
        "tokens.py", ("IN INT32 [1]",), ("TOKEN INT32 [1]",), config="model_transaction_policy { decoupled: true }"
    ),
    "tally": Model("functions.py", ("IN INT32 [1]",), ("SUM INT32 [1]",), 8, SEQUENCES, {"function": "tally"}),
    "text": Model(
        "functions.py",
        ("TEXT BYTES [1]", "TIMES INT32 [1] optional: true"),
        ("UPPER BYTES [1]",),
        max_batch_size=8,
        parameters={"function": "shout"},
    ),
    "detector": Model(
        "functions.py",
        ("images FP16 [3, -1, -1]", "mask UINT8 [-1, -1]"),
        ("output0 FP16 [84, -1]",),
        max_batch_size=32,
        config="dynamic_batching { preferred_batch_size: [32] max_queue_delay_microseconds: 2000 }",
        parameters={"function": "detect", "sleep_ms": 5},
    ),
    "counting": Model(
        "functions.py", ("N INT32 [1]",), ("RANGE INT32 [-1]", "SAME INT32 [1]"), parameters={"function": "count_up"}
    ),
    "optional": Model("functions.py", ("IN FP32 [4]", "EXTRA FP32 [4] optional: true"), parameters={"function": "add"}),
    "bls": Model("functions.py", parameters={"function": "call_paced"}, needs=("paced",)),
    "pipeline": ensemble(("paced", {"IN": "IN"}, "middle"), ("cold", {"IN": "middle"}, "OUT")),
    "left": echo(sleep_ms=10),
    "right": echo(sleep_ms=20),
    "join": Model("functions.py", ("A FP32 [4]", "B FP32 [4]"), parameters={"function": "add"}),
    "fanout": ensemble(
        ("left", {"IN": "IN"}, "a"), ("right", {"IN": "IN"}, "b"), ("join", {"A": "a", "B": "b"}, "OUT")
    ),
    "recorder": Model(
        "recorder.py",
        tuple(f"{datatype} {datatype} [-1] optional: true" for datatype in DATATYPES),
        tuple(f"OUT_{datatype} {datatype} [-1]" for datatype in DATATYPES),
        max_batch_size=8,
    ),
    "seq_recorder": Model("recorder.py", ("IN INT32 [1]",), ("OUT INT32 [1]",), 8, SEQUENCES),
}


class Triton:
    """A running server, and what it can tell a test."""

    def __init__(self, running, repository, models):
        self.process, self.log = running.process, running.log
        self.http, self.grpc, self.metrics = running.http, running.grpc, running.metrics
        self.repository, self.models = repository, models

    def url(self, protocol):
        return {"http": self.http, "grpc": self.grpc}[protocol.lower()]

    def call(self, path, body=None):
        """The JSON reply to a GET of /v2/PATH, or to a POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self.http}/v2/{path}", data, timeout=60) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            with error:
                raise RuntimeError(f"{path}: {error.code} {error.read().decode()}") from None

    def load(self, *names):
        """Loads those of these models that are not ready, and the models that they call."""
        ready = {model["name"] for model in self.call("repository/index", {"ready": True})}
        for name in with_needs(names, self.models):
            if name not in ready:
                self.call(f"repository/models/{name}/load", {})

    def reload(self, name):
        """Starts the model afresh, in a new process."""
        (self.repository / name / "1/model.py").touch()
        self.call(f"repository/models/{name}/load", {})

    def stats(self, name, version=None):
        """Triton's counters for one version, by default the highest. They count other tests too: take differences."""
        versions = {int(each["version"]): each for each in self.call(f"models/{name}/stats")["model_stats"]}
        return versions[int(version or max(versions))]

    def records(self, name):
        """What a recorder has seen since the last call, in order. Ask with no request in flight."""
        path = self.repository / name / "records.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]

    def regions(self, kind="system"):
        """The name, key, offset and byte_size of each registered region. The other kind is "cuda"."""
        return self.call(f"{kind}sharedmemory/status")


def region_files(pid):
    """The system regions of one loadgen process. Triton's own files hold a UUID, a part of which can equal the pid."""
    return [path.name for path in Path("/dev/shm").iterdir() if re.match(rf"loadgen-[0-9a-f]+-{pid}-", path.name)]


def with_needs(names, models):
    """These names, each after the models that it calls."""
    ordered = []
    for name in names:
        ordered += [*with_needs(getattr(models[name], "needs", ()), models), name]
    return list(dict.fromkeys(ordered))


@contextmanager
def start_triton(installation, models, *, flags=(), auto_complete=False, **options):
    """Serves a list of names from MODELS, or a dict of new models by name. `options` are those of `serve`."""
    known = MODELS | (models if isinstance(models, dict) else {})
    names = with_needs(models, known)
    flags = [
        "--cache-config=local,size=16777216",
        *["--disable-auto-complete-config"] * (not auto_complete),  # It would start each Python model twice.
        "--strict-readiness=false",  # The server stays ready beside a broken model.
        *flags,
    ]
    with tempfile.TemporaryDirectory(prefix="loadgen-models-") as folder:
        for name in names:
            if isinstance(known[name], Model):
                known[name].write(Path(folder, name))
            else:
                shutil.copytree(known[name], Path(folder, name))
        working = [name for name in names if name != "broken"]
        with server.serve(installation, Path(folder), working, flags=flags, **options) as running:
            triton = Triton(running, Path(folder), known)
            if "broken" in names:
                with suppress(RuntimeError):
                    triton.load("broken")
            yield triton


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str


class Loadgen:
    """Runs `python -m loadgen` in a folder. Arguments may be anything with a str; `env` adds to the environment."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def __call__(self, *args, env=None, timeout=120):
        process = self.start(*args, env=env)
        out, err = process.communicate(timeout=timeout)
        return Outcome(process.returncode, out, err)

    def start(self, *args, env=None, **options):
        """A Popen with text pipes, which leads its own process group. `options` override those given to Popen."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "loadgen", *map(str, args)]
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        process = subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **pipes | options)
        self.started.append(process)
        return process

    def close(self):
        for process in self.started:
            with process:
                process.terminate()  # Gently first: Triton can crash if a client leaves with requests in flight.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
