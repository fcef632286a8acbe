"""The models that MLServer and KServe serve, each from its own environment. OUT is twice IN."""

import json
from pathlib import Path

# The shape in each one's metadata. `bare` lists no tensors at all.
SHAPES = {"rows": [-1, 4], "free": [-1, -1], "bare": None}


def tensors(model, name):
    return [{"name": name, "datatype": "FP32", "shape": SHAPES[model]}] if SHAPES[model] else []


def double(values):
    """Also appends the shape to shapes.jsonl, in the server's working folder."""
    with Path("shapes.jsonl").open("a") as file:
        file.write(json.dumps(values.shape) + "\n")
    return values * 2
