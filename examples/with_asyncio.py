"""Many frames at once through shared memory, so that the server can batch them. With `loadgen demo --serve` running:

python examples/with_asyncio.py grpc://localhost:8001
"""

import asyncio
import sys

import numpy as np

import loadgen


async def main(url):
    frames = [np.full((1, 3, 384, 640), number / 20, np.float16) for number in range(20)]
    async with loadgen.Client("yolo", url=url, shared_memory="system", max_in_flight=8) as client:
        results = await asyncio.gather(*(client.infer_async({"images": frame}) for frame in frames))
    print(len(results), results[0]["output0"].shape)


asyncio.run(main(sys.argv[1]))
