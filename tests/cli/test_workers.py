"""--workers auto. A real worker's load depends on the machine, so the mark at which it counts as full is lowered."""

import pytest

import loadgen
from loadgen.inputs.tensors import DTYPES
from loadgen.load import processes
from loadgen.stats import saturation

SHAPES = [f"{name}:16" for name in DTYPES]


@pytest.fixture
def run(triton, monkeypatch):
    monkeypatch.setattr(saturation, "_FULL", 0)
    monkeypatch.setattr(processes, "usable_cores", lambda: 3)
    return lambda **flags: loadgen.run("recorder", url=triton.grpc, protocol="grpc", shape=SHAPES, **flags)


def test_workers_are_added_up_to_the_cores_and_the_level_is_measured_again(run, triton):
    triton.records("recorder")
    result = run(concurrency_range="4:5", duration=1.2, vary_inputs=True, shared_memory="system")
    assert [(level.concurrency, level.client.workers, level.client.bound) for level in result.levels] == [
        (4, 3, True),
        (5, 3, True),
    ]
    assert "client-bound" in [finding.code for finding in result.findings]
    sent = [tuple(each["sha256"] for each in record["inputs"].values()) for record in triton.records("recorder")]
    assert len(set(sent)) == len(sent) > sum(level.attempts for level in result.levels)


def test_a_counted_level_is_never_measured_again(run, triton):
    triton.records("recorder")
    (level,) = run(concurrency_range=4, request_count=50).levels
    assert (level.client.workers, len(triton.records("recorder"))) == (1, 50)


def test_a_number_of_workers_is_kept(run, triton):
    (level,) = run(concurrency_range=4, duration=0.5, workers=2).levels
    triton.records("recorder")
    assert level.client.workers == 2


def test_models_that_are_loaded_at_once_are_all_measured_again(run, triton, tmp_path):
    profile = tmp_path / "both.toml"
    profile.write_text('[[models]]\nmodel = "paced"\n[[models]]\nmodel = "left"\nconcurrency-range = 3')
    result = loadgen.run(profile=profile, url=triton.http, duration=0.6)
    assert [(level.variant, level.client.workers) for level in result.levels] == [("paced", 1), ("left", 3)]
    assert abs(triton.stats("paced")["last_inference"] - triton.stats("left")["last_inference"]) < 900
