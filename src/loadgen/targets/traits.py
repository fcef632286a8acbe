"""What a kind of service can do, as plain data that needs no server and no heavy import."""

from dataclasses import dataclass

from loadgen.plan import Protocol, Service
from loadgen.targets.engines import Engine


@dataclass(frozen=True, kw_only=True)
class Traits:
    kind: str  # As --service-kind and a saved plan name it.
    target: str  # The `Target` subclass, as "module:Class". It is imported when a run needs it.
    label: str = ""  # What a report calls a server that gives no name of its own.
    heading: str = ""  # Its "Service Kind" in perf_analyzer's text, if that is not `kind` in capitals.
    protocols: tuple[Protocol, ...] = ()  # The default comes first. Empty with no network.
    port: int | None = None  # The default, if it is not Triton's for the protocol.
    options: tuple[str, ...] = ()  # The options that this kind takes and some other does not, by keyword.
    required_options: tuple[str, ...] = ()
    ignored_options: tuple[str, ...] = ()  # Those that have no effect here, beyond what the traits below imply.
    in_process: bool = False  # The server runs inside loadgen: no network, no workers, and its CPU is not ours.
    tensors: bool = False  # Requests are tensors, with shapes, a batch size and parameters.
    versions: bool = False  # -x chooses a version, although requests are not tensors.
    path: bool = False  # Requests go to `Service.path`, which --endpoint sets.
    tokens: bool = False  # Replies are a language model's, and their tokens are counted.
    token_paths: tuple[str, ...] = ()  # The endings of the paths where that is so. Other paths' replies are not read.
    streams: bool = False  # A request can have several responses.
    sequences: bool = False  # Requests can form sequences or chats.
    regions: bool = False  # Tensors can travel in shared memory, and the other transport options apply.
    counters: bool = False  # The server may have a model config and statistics, in Triton's form.
    engines: tuple[Engine, ...] = ()  # The language model servers whose /metrics may be on the port of the requests.
    preload: tuple[tuple[Protocol, str], ...] = ()  # By protocol: a slow import of the sender, which workers do early.

    def counts_tokens(self, service: Service) -> bool:
        return service.path.partition("?")[0].endswith(self.token_paths)
