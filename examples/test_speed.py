"""A model's speed as a test. With `loadgen demo --serve` running:

SERVER_URL=grpc://localhost:8001 pytest examples/test_speed.py
"""

import os

import loadgen


def test_paced_answers_in_time():
    run = loadgen.run("paced", url=os.environ["SERVER_URL"], concurrency_range=2, request_count=50)

    level = run.to_frame().iloc[0]
    assert level["requests"] == 50
    assert level["latency_p50_us"] < 1_000_000
