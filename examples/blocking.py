"""One request after another. With `loadgen demo --serve` running:

python examples/blocking.py grpc://localhost:8001
"""

import sys

import numpy as np

import loadgen

with loadgen.Client("paced", url=sys.argv[1]) as client:
    for number in range(3):
        outputs = client.infer({"IN": np.full(4, number, np.float32)})
        print(outputs["OUT"])
