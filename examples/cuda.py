"""Tensors that never leave the GPU. It needs CuPy, and a Triton with GPU support that serves the demo's `yolo`:

python examples/cuda.py grpc://localhost:8001
"""

import sys

import cupy
import numpy as np

import loadgen

with loadgen.Client("yolo", url=sys.argv[1], shared_memory="cuda") as client:
    images = cupy.asarray(np.ones((2, 3, 384, 640), np.float16))  # A PyTorch tensor on this GPU would do too.
    detections = client.infer({"images": images})["output0"]
    print(detections.device.id, detections.shape)
