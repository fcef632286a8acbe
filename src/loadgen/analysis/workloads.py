"""Whether two runs did the same work, so that a difference between them means something."""

from decimal import Decimal
from pathlib import PurePath

from loadgen.analysis.figures import is_search
from loadgen.errors import LoadgenError
from loadgen.plan import Load
from loadgen.result import Run


def check_comparable(base: Run, new: Run) -> None:
    """Needs no levels. What only one of the runs knows is not held against the other."""
    if is_search(base) or is_search(new):
        raise LoadgenError(
            "a search (--slo or --binary-search) chooses its own loads, so its levels cannot be compared with another "
            "run's. Compare runs over one fixed range, or gate the search with --require 'throughput>=N'."
        )
    before, after = _workload(base), _workload(new)
    differences = [
        f"\n  {name}: {before[name]!r} in the baseline, {after[name]!r} in the new run"
        for name in before
        if name in after and before[name] != after[name]
    ]
    if differences:
        raise LoadgenError(
            f"the runs have different workloads, so they cannot be compared:{''.join(differences)}\n"
            "Use the baseline's flags and data, or record a new baseline."
        )


def cautions(base: Run, new: Run) -> list[str]:
    """Differences that do not forbid a comparison, but may explain one."""
    notes = []
    pairs = {
        name: (getattr(base.environment, name), getattr(new.environment, name)) for name in ("host", "cpu", "cores")
    }
    if changed := [f"{name} {old!r}, then {now!r}" for name, (old, now) in pairs.items() if old and now and old != now]:
        notes.append(f"The runs were made on different machines ({'; '.join(changed)}), which may explain a change.")
    files = [[PurePath(path).name for path in run.plan.data.files] for run in (base, new)]
    if files[0] != files[1]:
        notes.append(f"The runs read different data files ({files[0]}, then {files[1]}), which may explain a change.")
    return notes


def _workload(run: Run) -> dict[str, object]:
    """Leaves out what is not yet known, and what has no effect in this run."""
    plan, inputs = run.plan, run.model.inputs
    data, load, transport = plan.data, plan.load, plan.transport
    http, ranged = plan.connection.protocol == "http", load.mode in ("concurrency", "rate", "periodic")
    strings = not data.files and any(kind.startswith("BYTES") for kind in inputs.values())
    generated_sequences = run.model.sequences and not data.files
    facts: dict[str, object] = {
        # Another model may call its inputs by other names.
        "input datatypes and shapes": ", ".join(sorted(inputs.values())) or None,
        "batch size": data.batch_size,
        "kind of data": "files" if data.files else data.generated,
        "strings": (data.string_data or f"{data.string_length} random characters") if strings else None,
        "--vary-inputs": data.vary,
        "request parameters": data.parameters,
        "sequences": run.model.sequences if inputs else None,
        "sequence length": (plan.sequences.length or 20) if generated_sequences else None,
        "live sequences": plan.sequences.count if run.model.sequences and load.mode != "concurrency" else None,
        "load mode": load.mode,
        "load levels": _levels(load) if ranged else None,
        "request distribution": load.distribution if load.mode == "rate" else None,
        "request period": load.request_period if load.mode == "periodic" else None,
        "protocol": plan.connection.protocol,
        "TLS": any(endpoint.secure for endpoint in plan.connection.endpoints),
        "client": transport.client,
        "streaming": transport.streaming,
        "input tensor format": transport.input_format if http else None,
        "output tensor format": transport.output_format if http else None,
        "compression": transport.compression,
        "connections": None if http else transport.connections,
        "gathered writes": transport.gather,
        "shared memory": transport.shared_memory,
    }
    return {name: fact for name, fact in facts.items() if fact is not None}


def _levels(load: Load) -> str:
    """One spelling for ranges that hold the same levels, such as 40:100:25 and 40:90:25."""
    if load.end is None:
        return f"{load.start:.12g}:0:{load.step:.12g}"
    start, end, step = (Decimal(str(value)) for value in (load.start, load.end, load.step))
    last = start + max(0, int((end - start) / step)) * step
    return f"{load.start:.12g}" if last == start else f"{load.start:.12g}:{float(last):.12g}:{load.step:.12g}"
