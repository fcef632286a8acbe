"""Every flag of the measuring command, in the groups that --help shows. This must stay quick to import."""

from typing import Any

import click


class Flag(click.Option):
    """`ours` is one that perf_analyzer lacks. `path` is relative to the profile that gives it."""

    def __init__(
        self, names: str, metavar: str | None, text: str, *, ours: bool = False, path: bool = False, **more: Any
    ):
        switch = {"is_flag": True} if metavar is None and not more.get("count") else {}
        super().__init__(names.split(), metavar=metavar, help=text, **switch, **more)
        self.ours, self.path = ours, path


def _choice(names: str, words: str, text: str, **more: Any) -> Flag:
    return Flag(names, words, text, type=click.Choice(words.split("|"), case_sensitive=False), **more)


def _whole(names: str, metavar: str, text: str, least: int = 1, most: int = 2**62, **more: Any) -> Flag:
    return Flag(names, metavar, text, type=_Number(int, least, most), **more)


def _real(names: str, metavar: str, text: str, least: float = 1e-3, most: float = 1e9, **more: Any) -> Flag:
    return Flag(names, metavar, text, type=_Number(float, least, most), **more)


class _Number(click.ParamType):  # type: ignore[type-arg]
    """click's ranges let NaN through, and clutter the help."""

    name = "number"

    def __init__(self, kind: type[int] | type[float], least: float, most: float) -> None:
        self._kind, self._least, self._most = kind, least, most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            number = self._kind(value)
        except ValueError:
            self.fail(f"{value!r} is not a {'whole ' if self._kind is int else ''}number.", param, ctx)
        if not self._least <= number <= self._most:
            side = f"at most {self._most:,.10g}" if number > self._most else f"at least {self._least:g}"
            self.fail(f"{value} is out of range: give {side}.", param, ctx)
        return number


MOST_IN_FLIGHT = 100_000

# fmt: off
GROUPS: dict[str, list[Flag]] = {
    "Model and server": [
        Flag("-m --model", "NAME", "The model to measure.", ours=True),
        Flag("-x --model-version", "VERSION", "Its version. Default: the latest.", ours=True),
        Flag("-u --url", "ADDRESS", "host:port or a URL; several with commas. Default: localhost:8000, or 8001 for gRPC.", ours=True),
        _choice("-i --protocol", "http|grpc", "Default: http, or what the URL says.", ours=True),
        Flag("-H --header", "NAME:VALUE", "A header for every call. Repeatable. Its value is never written out.", ours=True, multiple=True),
        _real("--timeout", "SECONDS", "Bounds each request and each control call. Default: 60.", most=1e6, ours=True),
        Flag("--service-kind", "triton|triton_c_api|openai", "Default: triton, which is any KServe v2 server."),
        Flag("--triton-server-directory", "FOLDER", "For the C API: where lib/libtritonserver.so is.", path=True),
        Flag("--model-repository", "FOLDER", "For the C API.", path=True),
        Flag("--profile", "FILE.toml", "Flags from a file. The command line overrides them.", ours=True),
    ],
    "Load": [
        Flag("--concurrency-range", "START:END:STEP", "Requests in flight. An END of 0 goes on until -l. Default: 1."),
        Flag("--request-rate-range", "START:END:STEP", "Requests a second, sent whether or not others are answered."),
        _choice("--request-distribution", "constant|poisson", "Of the arrivals at a rate. Default: constant."),
        Flag("--request-intervals", "FILE", "Gaps between requests in microseconds, one a line, cycled.", path=True),
        Flag("--fixed-schedule", None, "Send each step of --input-data once, at its timestamp."),
        Flag("--periodic-concurrency-range", "START:END:STEP", "Add requests to a decoupled model as responses come."),
        _whole("--request-period", "N", "Responses after which it adds them. Default: 10."),
        _real("-l --latency-threshold", "MS", "End the sweep at the first level this slow.", least=0),
        Flag("--binary-search", None, "Bisect the range for the highest load within -l."),
        Flag("--slo", "THRESHOLD", "Find the highest load that meets it, such as 'p99<30ms'. Repeatable.", ours=True, multiple=True),
        _whole("--max-in-flight", "N", "The most requests that a rate or an open range may have in flight. Default: 1000.", most=MOST_IN_FLIGHT, ours=True),
        Flag("--workers", "auto|N", "Processes that send. Default: auto, which adds them as they near their limit.", ours=True),
        Flag("--ray-address", "ADDRESS", "Run the workers on this Ray cluster: host:port, or auto.", ours=True),
    ],
    "Measurement": [
        _real("--precision", "PERCENT", "Measure until the 95% intervals are this narrow. Default: 3.", most=100, ours=True),
        _real("--max-duration", "SECONDS", "But no longer than this at a level. Default: 30.", ours=True),
        _real("--duration", "SECONDS", "Measure each level for a fixed time instead.", ours=True),
        _whole("--request-count", "N", "Send exactly this many requests instead.", least=0),
        _whole("--warmup-request-count", "N", "Send this many first, and leave them out.", least=0),
        _real("--percentile", "P", "Judge by this latency percentile, not the mean. May be fractional.", least=-1, most=99.9999),
        _choice("--measurement-mode", "time_windows|count_windows", "Use perf_analyzer's rule: three windows that agree. -p, -s and -r choose it too."),
        _whole("-p --measurement-interval", "MS", "A time window lasts 1.2 times this. Default: 5000.", most=10**9),
        _whole("--measurement-request-count", "N", "Requests in a count window. Default: 50."),
        _real("-s --stability-percentage", "PERCENT", "How far the windows may differ. Default: 10.", least=0),
        _whole("-r --max-trials", "N", "The most windows at a level. Default: 10."),
        Flag("--bls-composing-models", "NAME[:VERSION],...", "Also report these models, which this one calls."),
        Flag("--collect-metrics", None, "Read GPU figures from the server's metrics."),
        Flag("--metrics-url", "URL", "Default: port 8002 of the server's host, /metrics."),
        _whole("--metrics-interval", "MS", "Default: 1000.", most=10**9),
    ],
    "Data": [
        _whole("-b --batch-size", "N", "Inferences in each request. Default: 1.", ours=True),
        Flag("--shape", "NAME:D1,D2", "A variable input's shape, without the batch dimension. Repeatable.", multiple=True),
        Flag("--input-data", "random|zero|PATH", "A JSON, .npy or .npz file, or a folder. Repeatable. Default: random.", path=True, multiple=True),
        _whole("--string-length", "N", "Of generated strings. Default: 128.", least=0),
        Flag("--string-data", "TEXT", "Send this as every string."),
        _whole("--seed", "N", "For generated data, arrivals and sequences. Default: 0.", least=0, ours=True),
        Flag("--vary-inputs", None, "Make each request's data unique, so that no cache is hit.", ours=True),
        Flag("--request-parameter", "NAME:VALUE:TYPE", "TYPE is bool, int, uint, float, double or string. Repeatable.", multiple=True),
        _real("--rtol", "X", "Relative tolerance of floats in validation data. Default: 0.001.", least=0, ours=True),
        _real("--atol", "X", "Absolute tolerance. Default: 0.00001.", least=0, ours=True),
        Flag("--skip-reply-check", None, "Measure even if the reply does not match the model's signature.", ours=True),
    ],
    "Sequences": [
        _whole("--sequence-length", "N", "Default: a data file's stream, or 20.", least=0, most=10**12),
        _real("--sequence-length-variation", "PERCENT", "Either way. Default: 20.", least=0),
        Flag("--sequence-id-range", "FIRST[:END]", "END is excluded. Default: a random range."),
        _whole("--num-of-sequences", "N", "Live at once under a rate. Default: 4.", most=MOST_IN_FLIGHT),
        Flag("--serial-sequences", None, "One request in flight for each sequence. Always so."),
    ],
    "Language models, with --service-kind openai": [
        Flag("--endpoint", "PATH", "v1/chat/completions, which is the default, v1/completions or v1/embeddings."),
        _whole("--prompt-tokens", "N", "About how long a generated prompt is. Default: 128.", most=10**7, ours=True),
        _whole("--output-tokens", "N", "How many tokens to ask for.", most=10**7, ours=True),
        _whole("--session-concurrency", "N", "Hold this many chats of several turns.", most=MOST_IN_FLIGHT),
        Flag("--api-key-env", "NAME", "The environment variable that holds the key.", ours=True),
    ],
    "Transport": [
        _choice("--shared-memory", "none|system|cuda", "Where the tensors lie. Default: none, on the wire."),
        _choice("--shared-memory-use", "reuse|copy|register", "For each request, also copy the tensors, or also register regions. Default: reuse.", ours=True),
        _whole("--output-shared-memory-size", "BYTES", "For each output of variable size. Default: from a first reply."),
        _whole("--cuda-device", "N", "The GPU for CUDA regions. Default: 0.", least=0, most=1024, ours=True),
        Flag("--streaming", None, "Use gRPC streams, one for each request in flight, or stream tokens from an OpenAI endpoint."),
        _choice("--input-tensor-format", "binary|json", "Over HTTP. Default: binary where the server takes it."),
        _choice("--output-tensor-format", "binary|json", "Likewise."),
        _choice("--grpc-compression-algorithm", "none|gzip|deflate", "Of requests. Default: none."),
        _whole("--connections", "N", "gRPC connections from each worker. Default: 1.", most=1024, ours=True),
        _choice("--client", "loadgen|tritonclient", "Send through our own client, or NVIDIA's SDK. Default: loadgen.", ours=True),
        Flag("--no-gather", None, "Write each request by itself, not those due together at once.", ours=True),
    ],
    "Gates": [
        Flag("--require", "THRESHOLD", "Such as 'p99<30ms', 'throughput>=500' or 'errors<0.1%'. Repeatable.", ours=True, multiple=True),
        Flag("--max-error-rate", "SHARE", "Exit 99 above it, such as 1%. Default: 0.", ours=True),
        _whole("--repeat", "N", "Measure every level this many times. Default: 1, or 4 with --versus.", most=1000, ours=True),
        Flag("--baseline", "RUN.json", "Compare with a saved run.", ours=True, path=True),
        Flag("--versus", "URL|MODEL[:VERSION]", "Compare with another target, measured in turns.", ours=True),
        Flag("--tolerance", "SHARE", "The change that a comparison lets pass. Default: 5%.", ours=True),
        Flag("--metric", "NAME", "What it compares: throughput, mean, p99... Repeatable. Default: throughput and p50.", ours=True, multiple=True),
    ],
    "Reports": [
        Flag("-f --csv", "FILE", "perf_analyzer's CSV.", ours=True, path=True),
        Flag("--verbose-csv", None, "With its further columns."),
        Flag("-o --output", "FILE", "By extension: .json (the result), .csv, .md, .xml (JUnit) or .html. Repeatable.", ours=True, path=True, multiple=True),
        Flag("--profile-export-file", "FILE", "Every request with its times and tensors, as JSON.", path=True),
        _choice("--format", "table|plain", "Default: a table on a terminal, perf_analyzer's text otherwise.", ours=True),
        Flag("-v --verbose", None, "Show each window in the plain text.", ours=True, count=True),
    ],
    "TLS": [
        Flag("--ssl-grpc-use-ssl", None, "Use TLS for gRPC, as grpcs:// does. For HTTP, give an https:// URL."),
        Flag("--ssl-grpc-root-certifications-file", "FILE", "CA certificates. Default: the system's.", path=True),
        Flag("--ssl-grpc-certificate-chain-file", "FILE", "The client's certificate.", path=True),
        Flag("--ssl-grpc-private-key-file", "FILE", "Its key.", path=True),
        Flag("--ssl-https-ca-certificates-file", "FILE", "CA certificates. Default: the system's.", path=True),
        Flag("--ssl-https-client-certificate-file", "FILE", "The client's certificate.", path=True),
        _choice("--ssl-https-client-certificate-type", "pem|der", "Default: pem."),
        Flag("--ssl-https-private-key-file", "FILE", "Its key.", path=True),
        _choice("--ssl-https-private-key-type", "pem|der", "Default: pem."),
        _choice("--ssl-https-verify-peer", "0|1", "0 trusts any certificate. Default: 1."),
        _choice("--ssl-https-verify-host", "0|1|2", "0 accepts any name in it. Default: 2."),
        Flag("--tls-server-name", "NAME", "The name that the certificate must have. Default: the host.", ours=True),
    ],
    "Tracing, set on the server": [
        _choice("--trace-level", "off|timestamps|tensors", "Repeatable.", multiple=True),
        _whole("--trace-rate", "N", "Trace one request in N.", least=0),
        _whole("--trace-count", "N", "Stop after N traces, or never for -1.", least=-1),
        _whole("--log-frequency", "N", "Write a trace file for each N traces.", least=0),
    ],
    "Also taken from perf_analyzer's scripts": [
        Flag("-a --async asynchronous", None, "No effect: the load never waits for a thread."),
        Flag("--sync", None, "Likewise."),
        _whole("--max-threads", "N", "Likewise."),
        _whole("-t first_concurrency", "N", "Deprecated: the START of --concurrency-range."),
        _whole("-c last_concurrency", "N", "Deprecated: its END.", least=0),
        Flag("-d dynamic_concurrency", None, "Deprecated: no effect."),
        Flag("-z zeros", None, "Deprecated: --input-data zero."),
        Flag("--data-directory", "PATH", "Deprecated: --input-data.", path=True),
    ],
}
# fmt: on

# perf_analyzer's other flags, with what to do instead.
_KSERVE = "Serve the model over KServe v2 (Triton, MLServer and KServe all can), or keep perf_analyzer for it."
REFUSED = {
    "--enable-mpi": "To load several models at once, list them in a --profile.",
    "--model-signature-name": f"It is for TensorFlow Serving. {_KSERVE}",
    "--grpc-method": "It is for arbitrary gRPC services. Use ghz for those.",
    "--proto": "It is for arbitrary gRPC services. Use ghz for those.",
}
REFUSED_KINDS = {"tfserving": _KSERVE, "torchserve": _KSERVE, "dynamic_grpc": "Use ghz for arbitrary gRPC services."}

FLAGS = [flag for flags in GROUPS.values() for flag in flags]
