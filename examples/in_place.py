"""Prepares each frame straight into shared memory, and reads the result there. With `loadgen demo --serve` running:

python examples/in_place.py grpc://localhost:8001
"""

import sys

import numpy as np

import loadgen

frames = np.random.default_rng(0).integers(0, 256, (3, 384, 640, 3), np.uint8)

with loadgen.Client("yolo", url=sys.argv[1], shared_memory="system") as client, client.borrow() as loan:
    for frame in frames:
        np.divide(frame.transpose(2, 0, 1), 255, out=loan.inputs["images"][0])
        scores = loan.infer()["output0"][0, 4:]  # A view, which the next request overwrites.
        print(scores.shape, scores.max())
