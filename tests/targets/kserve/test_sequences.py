import json
import signal
import time
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import pytest

from tests.load.running import TRANSPORTS, arguments, measure
from tests.support import MODELS

START, END = 1, 2
STREAMS = {10: [10, 11, 12], 20: [20, 21, 22, 23, 24]}
FLAGS = "-m seq_recorder --input-data streams.json"


@pytest.fixture(autouse=True)
def streams(triton, loadgen):
    data = [[{"IN": [value]} for value in stream] for stream in STREAMS.values()]
    (loadgen.folder / "streams.json").write_text(json.dumps({"data": data}))
    triton.records("seq_recorder")


def whole_sequences(records):
    """Each one's records, having checked that it has one start, the steps of a stream in order, and one end."""
    live, ended = defaultdict(list), []
    for record in records:
        steps = live[record["correlation_id"]]
        assert bool(record["flags"] & START) == (not steps)
        steps.append(record)
        if record["flags"] & END:
            values = [bytes.fromhex(step["inputs"]["IN"]["hex"])[0] for step in steps]
            assert values == (STREAMS[values[0]] * len(values))[: len(values)]
            ended.append(live.pop(record["correlation_id"]))
    assert not live
    return ended


def most_live(records):
    return max(accumulate(bool(each["flags"] & START) - bool(each["flags"] & END) for each in records))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_count_is_met_with_whole_sequences(triton, loadgen, transport):
    run, outcome = measure(loadgen, triton, f"{FLAGS} --concurrency-range 3 --request-count 61", transport)
    records = triton.records("seq_recorder")
    sequences = whole_sequences(records)
    assert (len(records), most_live(records)) == (61, 3)
    assert sum(len(each) not in (3, 5) for each in sequences) <= 3  # Those that the count cut short.
    assert run.levels[0].sequences == len(sequences)
    assert f"Sequence count: {len(sequences)} (" in outcome.out


def test_two_workers_keep_to_the_ids_and_the_length_and_close_each_level(triton, loadgen):
    flags = "--sequence-id-range 50:55 --sequence-length 7 --sequence-length-variation 0 --workers 2"
    measure(loadgen, triton, f"{FLAGS} {flags} --concurrency-range 1:5:4 -p 80 -s 100000", "stream")
    records = triton.records("seq_recorder")
    lengths = [len(each) for each in whole_sequences(records)]
    assert {each["correlation_id"] for each in records} == {50, 51, 52, 53, 54}
    assert max(lengths) == 7
    assert len(lengths) - lengths.count(7) <= 1 + 1 + 5  # The reply check, and those live as a level ends.


@pytest.mark.parametrize(
    ("transport", "flags"),
    [("stream", "-p 100 -s 100000 --serial-sequences"), ("http", "--request-count 50 --workers 2")],
)
def test_a_rate_keeps_the_number_of_sequences_live(triton, loadgen, transport, flags):
    flags += " --request-rate-range 100 --num-of-sequences 6 --sequence-length 20"
    run, _ = measure(loadgen, triton, f"{FLAGS} {flags}", transport)
    records = triton.records("seq_recorder")
    whole_sequences(records)
    assert most_live(records) == 6
    assert len(records) == (50 if transport == "http" else run.levels[0].attempts + 1)


def test_two_runs_at_once_share_no_ids_and_close_their_sequences_when_interrupted(own_triton, loadgen):
    server = own_triton(dict.fromkeys(("a", "b"), MODELS["seq_recorder"]))
    flags = "--input-data streams.json --sequence-length 1000000 --duration 60"
    processes = {
        "a": loadgen.start(*arguments(server, f"-m a {flags} --concurrency-range 4", "stream")),
        "b": loadgen.start(*arguments(server, f"-m b {flags} --request-rate-range 200", "http")),
    }
    while min(server.stats(name)["inference_count"] for name in processes) < 20:
        assert all(process.poll() is None for process in processes.values())
        time.sleep(0.05)
    for process in processes.values():
        process.send_signal(signal.SIGINT)
    ids = []
    for name, process in processes.items():
        process.communicate(timeout=60)
        assert process.returncode == 130
        ids.append({each[0]["correlation_id"] for each in whole_sequences(server.records(name))})
    assert not ids[0] & ids[1]


@pytest.mark.parametrize(
    ("transport", "load"), [("stream", "--concurrency-range 3"), ("http", "--request-rate-range 400")]
)
def test_a_sequence_is_closed_after_a_failure(own_triton, loadgen, transport, load):
    script = Path(__file__).parents[2] / "load/models/stumbling.py"
    server = own_triton({"seq_recorder": replace(MODELS["seq_recorder"], script=script)})
    run, _ = measure(loadgen, server, f"{FLAGS} {load} --request-count 70 --max-error-rate 20%", transport)
    sequences = whole_sequences(server.records("seq_recorder"))
    assert (sum(map(len, sequences)), run.levels[0].requests, sum(run.levels[0].errors.values())) == (70, 60, 10)
    assert not any(step["failed"] for each in sequences for step in each[:-2])
