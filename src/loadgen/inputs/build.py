"""From a model's signature and the data flags to the requests that are sent."""

from loadgen.errors import LoadgenError
from loadgen.inputs.generate import generate
from loadgen.inputs.layout import Layout
from loadgen.inputs.signature import Signature
from loadgen.inputs.workload import Workload
from loadgen.plan import Data


def build_workload(signature: Signature, data: Data, seed: int, scheduled: bool = False) -> Workload:
    layout = Layout(signature, data)
    if data.files or scheduled:
        raise LoadgenError("data files cannot be read yet. Use --input-data random or zero.")
    return Workload((generate(layout, data, seed),), (range(1),), warnings=tuple(layout.warnings))
