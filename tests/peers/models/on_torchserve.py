"""A TorchServe handler that answers with the sum of an upload's bytes, and records what it was given."""

import hashlib
import json
import os
from pathlib import Path

import torch


def handle(batch, context):
    if batch is None:  # TorchServe's first call only loads the model.
        return None
    [fields] = batch
    with Path(os.environ["RECORDS"]).open("a") as records:
        hashes = {name: hashlib.sha256(value).hexdigest() for name, value in fields.items()}
        records.write(json.dumps({"version": context.manifest["model"]["modelVersion"], "fields": hashes}) + "\n")
    [upload] = fields.values()
    if upload == b"fail":
        raise ValueError("planned failure")
    return [str(int(torch.frombuffer(bytearray(upload), dtype=torch.uint8).sum()))]
